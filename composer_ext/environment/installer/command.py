"""The installer's command line: look at the machine, say what will run, and run it."""

import argparse
import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from composer_ext.environment.installer.steps import Machine, Request, Step, newest_torch, plan
from composer_ext.environment.toolchain import find_tools, torch_cuda
from composer_ext.errors import ComposerExtError, did_you_mean

# uv does not read pip's settings, and without these it could reach no index, or write to no container's Python.
_PIP_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "cert": "SSL_CERT_FILE",
    "break-system-packages": "UV_BREAK_SYSTEM_PACKAGES",
}


def main(arguments: Sequence[str], clone: Path) -> int:
    request, dry_run = _parse(arguments, clone)
    try:
        machine = look()
        first = []
        if machine.uv[0] == sys.executable and "uv" not in machine.versions:
            first.append(Step("Install uv, which can set Composer's pins aside.", [*_module("pip"), "install", "uv"]))
        if "torch" not in machine.versions:
            _carry_out([*first, newest_torch(machine)], dry_run)
            if dry_run:
                return 0
            first, machine = [], look()
        _carry_out([*first, *plan(request, machine)], dry_run)
    except ComposerExtError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def look() -> Machine:
    importlib.invalidate_caches()
    # Reversed, so that of two copies the one that an import finds is kept.
    found = [distribution.metadata for distribution in reversed(list(metadata.distributions()))]
    named = {re.sub(r"[-_.]+", "-", fields["Name"]).lower(): fields for fields in found if "Name" in fields}
    needs = "\n".join(named["torchvision"].get_all("Requires-Dist") or ()) if "torchvision" in named else ""
    pin = re.search(r"^torch *\(?([=>]=[^),;\s]+)", needs, re.MULTILINE)
    uv, cuda = shutil.which("uv"), torch_cuda()
    return Machine(
        python=sys.executable,
        uv=(uv,) if uv and "uv" not in named else _module("uv"),
        versions={name: fields["Version"] for name, fields in named.items()},
        cuda=cuda,
        tools=find_tools(cuda),
        torchvision_pin=pin[1] if pin else "",
        has_gpu=Path("/dev/nvidiactl").exists(),
        cpath=os.environ.get("CPATH", ""),
    )


def _parse(arguments: Sequence[str], clone: Path) -> tuple[Request, bool]:
    project = tomllib.loads((clone / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    known = project["optional-dependencies"]
    parser = argparse.ArgumentParser(
        prog="python scripts/install.py",
        description="Install composer-ext into this Python, beside the torch that is there, or with the newest.",
        allow_abbrev=False,
    )
    parser.add_argument("--te", action="store_true", help="build NVIDIA Transformer Engine, unless it is there")
    parser.add_argument("--flash-attn", action="store_true", help="install flash-attn, unless it is there")
    parser.add_argument("--extras", action="append", default=[], metavar="a,b", help=f"any of {', '.join(known)}")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")
    given = parser.parse_args(arguments)
    extras = dict.fromkeys(",".join(given.extras).lower().replace(",", " ").split())
    for unknown in extras.keys() - known.keys():
        parser.error(f"there is no extra `{unknown}`. {did_you_mean(unknown, known)}")
    gpu = "gpu" in extras  # That extra's own pins hold only for Composer's torch.
    others = tuple(extra for extra in extras if extra != "gpu")
    return Request(str(clone), given.te or gpu, given.flash_attn or gpu, others), given.dry_run


def _carry_out(steps: Sequence[Step], dry_run: bool) -> None:
    for step in steps:
        print(f"# {step.purpose}\n{step.as_shell()}".rstrip(), end="\n\n", flush=True)
    if dry_run:
        return
    # A build finds ninja on PATH, and is several times slower without it.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    variables = {"UV_COMPILE_BYTECODE": "1", **_settings_from_pip(), **os.environ, "PATH": path}
    for step in steps:
        if not step.command:
            continue
        print(f"==> {step.purpose}", flush=True)
        lines = "".join(f"{line}\n" for line in step.input_lines)
        if status := subprocess.run(
            step.command, input=lines, text=True, env=variables | {**step.variables}
        ).returncode:
            raise ComposerExtError(
                f"This step failed: {step.purpose}",
                f"It ended with status {status}. Its own message is above.",
                "Mend that, and run the installer again. What it has installed so far is kept.",
                id="install-step",
            )


def _settings_from_pip() -> dict[str, str]:
    """They are never printed, as an index's address can hold a password."""
    listed = subprocess.run([*_module("pip"), "config", "list"], capture_output=True, text=True).stdout
    settings = dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
    return {
        variable: ast.literal_eval(settings[f"{section}.{name}"])
        for section in ("global", "install", ":env:")
        for name, variable in _PIP_SETTINGS.items()
        if f"{section}.{name}" in settings
    }


def _module(name: str) -> tuple[str, ...]:
    return sys.executable, "-m", name
