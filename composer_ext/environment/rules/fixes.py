"""Commands to paste, with versions that fit what is installed."""

import shlex

from packaging.version import Version

from composer_ext.environment.compatibility import before, data, row_for
from composer_ext.environment.facts import FLASH, TE, Facts


def suggested(package: str) -> str:
    return data()["suggested"][package]


def cuda_major(facts: Facts) -> str:
    return (facts.torch.cuda or "12").partition(".")[0]


def install_torch(facts: Facts, build: str | None = None) -> str:
    """Reinstall torch at its present release, or at the suggested one if it is absent or too old for this package."""
    present = facts.version("torch")
    version = present.base_version if present and not before(present, suggested("torch")) else suggested("torch")
    if build is None:
        blackwell = any(major >= 10 for major, _ in facts.capabilities)
        build = "cu128" if blackwell else "auto"
    return f"pip install uv && uv pip install --reinstall --torch-backend={build} torch=={version} torchvision"


def uninstall_te(facts: Facts) -> str:
    return "pip uninstall -y " + (" ".join(name for name in facts.packages if name.startswith(TE)) or TE)


def install_te(facts: Facts) -> str:
    # pip's cache may hold the very extension that was built against another torch.
    release = f"{TE}[pytorch,core_cu{cuda_major(facts)}]=={suggested(TE)}"
    command = f"pip install --no-build-isolation --no-cache-dir {shlex.quote(release)}"
    return f"{uninstall_te(facts)} && {command}" if TE in facts.packages else command


def install_flash(facts: Facts, *, rebuild: bool = False, for_te: bool = False) -> str:
    """flash-attn's setup.py imports torch, which pip's isolated build environment lacks."""
    version = Version(suggested(FLASH))
    if te := facts.version(TE):
        bound = row_for(data()["te"]["flash_since"], te)[1]
        ceiling = Version(bound.lstrip("<="))
        if for_te or not before(ceiling, data()["flash"]["oldest"]):
            version = min(version, ceiling)
    command = f"pip install --no-build-isolation {FLASH}=={version}"
    if FLASH in facts.packages:
        command += " --force-reinstall --no-deps --no-cache-dir"
    if rebuild:  # Otherwise setup.py fetches a prebuilt wheel, which may be the broken one.
        command = f"FLASH_ATTENTION_FORCE_BUILD=TRUE {command}"
    return f"pip install packaging psutil ninja && {command}"


def torch_abi(facts: Facts) -> str:
    abi = {True: "the C++11 ABI", False: "the pre-C++11 ABI", None: "an unknown ABI"}[facts.torch.cxx11_abi]
    return f"It was built against another torch than {facts.version('torch')} in {facts.torch.location}, with {abi}."


def use_cudnn(folder: str) -> str:
    quoted = shlex.quote(folder)
    return f"export CUDNN_PATH={quoted} CUDNN_HOME={quoted} LD_LIBRARY_PATH={quoted}/lib:$LD_LIBRARY_PATH"
