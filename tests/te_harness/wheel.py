"""TE's wheel, which holds all of its Python, fetched once into a cache.

It is never installed beside Composer, whose import it would break.
"""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

# llm-foundry's pin, the newest that works beside torch 2.7.0, and the newest release.
VERSIONS = ("1.13.0", "2.19.0", "2.21.0")


def fetch(version):
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "composer-ext-tests")
    cache.mkdir(parents=True, exist_ok=True)
    folder, partial = cache / f"te-{version}", cache / f"te-{version}.partial"
    with FileLock(cache / f"te-{version}.lock"):
        if not folder.exists():
            install = ["install", "--quiet", "--upgrade", "--no-deps", "--target", str(partial)]
            subprocess.run([sys.executable, "-m", "pip", *install, f"transformer-engine=={version}"], check=True)
            partial.rename(folder)
    return folder
