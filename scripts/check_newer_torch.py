"""Check composer-ext on torch 2.11 with a newer torchao and no Transformer Engine, in an environment of its own.

Composer's pin on torch is overridden. The first run downloads several GB. Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSIONS = ("torch==2.11.*", "torchvision==0.26.*", "torchao>=0.15,<0.18")
_LEFT_OUT = {
    "they expect the checker to find the pinned torch and its CUDA": (
        "tests/environment/test_command.py",
        "tests/environment/test_gate.py",
        "tests/environment/test_installs.py",
    ),
    "torch 2.11 wants a scheduler key that 2.7's sharded checkpoints lack": (
        "tests/train/saving/test_kept.py::test_a_kept_checkpoint_resumes_to_the_unbroken_loss[1-sharded]",
    ),
}
_DESCRIBE = (
    "import importlib.util, torch, torchao; print('torch', torch.__version__, 'torchao', torchao.__version__); "
    "assert torch.__version__.startswith('2.11.') and not importlib.util.find_spec('transformer_engine')"
)


def install(folder: Path) -> None:
    if not (folder / "pyvenv.cfg").exists():
        venv.create(folder, with_pip=True)
    python, overrides = str(folder / "bin" / "python"), folder / "overrides.txt"
    overrides.write_text("\n".join(VERSIONS))
    # pip can't override a dependency's pin, and uv can.
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    command = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python, "--override", overrides.name]
    subprocess.run([*command, "--editable", f"{ROOT}[dev]"], check=True, cwd=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-torch-2.11", help="made if it is not there")
    arguments, for_pytest = parser.parse_known_args()
    folder = arguments.venv.expanduser().absolute()
    install(folder)
    for reason, tests in _LEFT_OUT.items():
        print(f"Left out, because {reason}: {', '.join(tests)}", flush=True)
        for_pytest += [f"--deselect={test}" for test in tests]
    checks = {
        "versions": ["python", "-c", _DESCRIBE],
        "quick start": ["composer", "-n", "1", "scripts/train.py", "yamls/quickstart.yaml", "max_duration=10ba"],
        "check": ["composer-ext", "check", "quickstart", "--probe"],
        "plan": ["composer-ext", "plan", "mpt-1b", "--gpu", "h100", "algorithms.fp8_ckpt.fp8.backend=torchao"],
        "GPU report": ["python", "scripts/gpu_report.py", "--miniature", "--output", str(folder / "report.md")],
        "tests": ["python", "-m", "pytest", "-q", *for_pytest],
    }
    environment = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    failed = [name for name, command in checks.items() if subprocess.run(command, cwd=ROOT, env=environment).returncode]
    print(f"Failed on torch 2.11: {', '.join(failed)}." if failed else "Everything passed on torch 2.11.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
