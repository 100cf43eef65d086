"""The installer, for real, in new environments. Each torch is a download of several GB, the first time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder, torch):
        self.folder = folder
        self.run(sys.executable, "-m", "uv", "venv", "--seed", "--python", sys.executable, folder)
        self.run(sys.executable, "-m", "uv", "pip", "install", "--python", folder / "bin/python", torch)

    def run(self, *command, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "UV_COMPILE_BYTECODE": "0"}
        done = subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def files(self, pattern):
        return sorted(self.folder.glob(f"lib/*/site-packages/{pattern}"))

    def torch_and_its_wheels(self):
        """Each one's name and version, and when it was installed."""
        records = [file for name in ("torch-", "triton-", "nvidia_") for file in self.files(f"{name}*/RECORD")]
        return {file.parent.name: file.parent.stat().st_mtime_ns for file in records}


@pytest.fixture
def environment(request, tmp_path):
    yield Environment(tmp_path / "venv", request.param)
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.slow
@pytest.mark.parametrize("environment", ["torch==2.7.0", "torch==2.11.0", "torch"], indirect=True)
def test_torch_stays_as_it_was_whatever_pip_is_held_to_and_the_quick_start_runs(environment, tmp_path):
    before = environment.torch_and_its_wheels()
    (tmp_path / "constraints.txt").write_text("torch<2\n")
    environment.run("python", "scripts/install.py", PIP_CONSTRAINT=str(tmp_path / "constraints.txt"))
    assert before and before.items() <= environment.torch_and_its_wheels().items()
    trained = environment.run("python", "scripts/train.py", "yamls/quickstart.yaml", "max_duration=3ba")
    assert "Trained to batch 3" in trained


@pytest.mark.build
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("environment", ["torch==2.7.0"], indirect=True)
def test_te_builds_beside_torch_2_7_and_every_symbol_resolves(environment):
    """It needs a CUDA 12 toolkit and no GPU. Without a toolkit it fails, with the installer's message."""
    before = environment.torch_and_its_wheels()
    environment.run("python", "scripts/install.py", "--te")
    assert before.items() <= environment.torch_and_its_wheels().items()
    assert environment.files("transformer_engine_torch-2.19.0.dist-info")
    assert environment.files("transformer_engine/**/transformer_engine_torch*.so")
    (core,) = environment.files("transformer_engine/**/libtransformer_engine.so")
    wheels = os.pathsep.join(map(str, environment.files("nvidia/*/lib")))
    # TE loads NVRTC by itself, before its core.
    linked = environment.run("ldd", "-r", core, LD_LIBRARY_PATH=wheels, LD_PRELOAD="libnvrtc.so.12")
    assert "libcublas" in linked
    assert [line for line in linked.splitlines() if "undefined symbol" in line or "not found" in line] == []
