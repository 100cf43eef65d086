"""Commands to paste. Where the installer can do the job, the fix is the installer, which picks the releases."""

import shlex

from composer_ext.environment.compatibility import before, data
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.errors import install_command


def suggested(package: str) -> str:
    return data()["suggested"][package]


def cuda_major(facts: Facts) -> str:
    return (facts.torch.cuda or "12").partition(".")[0]


def newest_stack(*, te: bool = False) -> str:
    """A new environment, since what was built against this torch would not load beside another."""
    install = install_command("--te") if te else install_command()
    return f"python3 -m venv .venv-gpu && . .venv-gpu/bin/activate && {install}"


def install_torch(facts: Facts, build: str | None = None) -> str:
    """Reinstall torch at its present release, or move to the newest if that one is absent or too old."""
    present = facts.version("torch")
    if not present:
        return install_command()
    if before(present, suggested("torch")):
        return newest_stack(te=TE in facts.packages)
    if build is None:
        blackwell = any(major >= 10 for major, _ in facts.capabilities)
        build = "cu128" if blackwell else "auto"
    if build == "cu128" and not before(present, data()["cuda_for"]["default_13_since_torch"]):
        build = "cu130"
    packages = f"torch=={present.base_version} torchvision"
    return f"pip install uv && uv pip install --reinstall --torch-backend={build} {packages}"


def uninstall_te(facts: Facts) -> str:
    return "pip uninstall -y " + (" ".join(name for name in facts.packages if name.startswith(TE)) or TE)


def install_te(facts: Facts) -> str:
    """The installer leaves alone a TE that is there."""
    if any(name.startswith(TE) for name in facts.packages):
        return f"{uninstall_te(facts)} && {install_command('--te')}"
    return install_command("--te")


def install_flash(facts: Facts, *, rebuild: bool = False) -> str:
    command = install_command("--flash-attn")
    if rebuild:  # Otherwise setup.py fetches a prebuilt wheel, which may be the broken one.
        command = f"FLASH_ATTENTION_FORCE_BUILD=TRUE {command}"
    return f"pip uninstall -y {FLASH} && {command}" if FLASH in facts.packages else command


def torch_abi(facts: Facts) -> str:
    abi = {True: "the C++11 ABI", False: "the pre-C++11 ABI", None: "an unknown ABI"}[facts.torch.cxx11_abi]
    return f"It was built against another torch than {facts.version('torch')} in {facts.torch.location}, with {abi}."


def use_cudnn(folder: str) -> str:
    quoted = shlex.quote(folder)
    return f"export CUDNN_PATH={quoted} CUDNN_HOME={quoted} LD_LIBRARY_PATH={quoted}/lib:$LD_LIBRARY_PATH"
