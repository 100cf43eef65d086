"""Runs tests/te once for each release of Transformer Engine, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.te_harness.wheel import VERSIONS

# The release that works beside torch 2.7.0 runs every time.
RELEASES = [pytest.param(version, marks=[] if version == "2.19.0" else pytest.mark.slow) for version in VERSIONS]


@pytest.mark.parametrize("version", RELEASES)
def test_on_the_real_transformer_engine(version):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "--tb=short", "--show-capture=no", "tests/te"]
    environment = os.environ | {"TE_VERSION": version}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
    assert " skipped" not in result.stdout.splitlines()[-1]
