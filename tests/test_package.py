"""Every way to install carries the YAMLs and data files, and runs from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.train.small import SMALL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])) or "uv"


def call(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def contents(package):
    files = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    return {file.relative_to(package): file.read_bytes() for file in files if file.suffix != ".pyc"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, with a wheel and an sdist each built straight from it."""
    clone = tmp_path_factory.mktemp("package") / "clone"
    shutil.copytree(ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "runs"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *arguments, cwd=clone)
    call(UV, "build", "--python", sys.executable, "--sdist", "--wheel", "--out-dir", "../dist", cwd=clone)
    return clone


def install(clone, way, target):
    source = f"git+{clone.as_uri()}" if way == "git" else next((clone.parent / "dist").glob(f"*.{way}"))
    call(UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", target, source, cwd=clone.parent)


@pytest.mark.parametrize("way", ["whl", "tar.gz", "git"])
def test_an_install_has_every_file(clone, way, tmp_path):
    install(clone, way, tmp_path)
    installed = contents(tmp_path / "composer_ext")
    assert {Path("yamls/quickstart.yaml"), Path("yamls/schema.json"), Path("py.typed")} <= installed.keys()
    assert installed == contents(clone / "composer_ext")


def test_an_installed_wheel_trains_the_quick_start_from_elsewhere(clone, tmp_path):
    site = tmp_path / "site"
    install(clone, "whl", site)
    where = [sys.executable, "-c", "import composer_ext; print(composer_ext.__file__)"]
    assert str(site) in call(*where, cwd=tmp_path, PYTHONPATH=str(site))
    output = call(site / "bin/composer-ext", "train", "quickstart", *SMALL, cwd=tmp_path, PYTHONPATH=str(site))
    assert "Trained to batch 4" in output
