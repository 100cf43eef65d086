"""Runs tests/te once for each release of Transformer Engine, each in a process of its own."""

import os
import re
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.te_harness.wheel import VERSIONS

# The release that goes with this torch runs every time, less its slow tests.
USUAL = "2.19.0" if version("torch").startswith("2.7.") else VERSIONS[-1]
RUNS = [
    (USUAL, "not slow"),
    *(pytest.param(release, "slow" if release == USUAL else "", marks=pytest.mark.slow) for release in VERSIONS),
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("release", "marks"), RUNS)
def test_on_the_real_transformer_engine(release, marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "--tb=short", "--show-capture=no", "tests/te"]
    environment = os.environ | {"TE_VERSION": release}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
    # Only a feature that these releases lack may be skipped, and the outer run says so.
    for skipped in re.findall(r"^SKIPPED .*", result.stdout, re.M):
        assert re.search(r": this (TE|transformers) ", skipped), skipped
        warnings.warn(f"On TE {release}: {skipped}", stacklevel=1)
