"""Rules on how Transformer Engine (TE) is installed: a meta package, a core for one CUDA major, a torch extension."""

import re
import shlex
from collections.abc import Iterator

from packaging.version import Version

from composer_ext.environment.compatibility import before, data
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.rules import fixes
from composer_ext.environment.run_spec import RunSpec
from composer_ext.environment.toolchain import obstacles

_NEEDS_DRIVER = re.compile(r"0 active drivers|libcuda\.so|no NVIDIA driver|libnvidia-ml")


def installation(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not job.needs(TE):
        yield from _unused(facts)
        return
    if TE not in facts.present and TE not in facts.packages:
        faults = [Finding("te-missing", "error", "Transformer Engine is not installed.", fixes.install_te(facts))]
    else:
        # A fault in the packages is the cause of the failed import, and says more.
        faults = [*_packages(facts), *_cuda_major(facts)] or list(_import(facts))
    yield from faults
    if facts.on_gpu and any(fault.fix == fixes.install_te(facts) for fault in faults):
        yield from _can_install(facts)


def _unused(facts: Facts) -> Iterator[Finding]:
    if (failure := facts.failure(TE)) and not (facts.assumed and _NEEDS_DRIVER.search(failure)):
        yield Finding(
            "te-import",
            "warning",
            f"Transformer Engine can't be imported: {failure}. This run does not need it, so `composer-ext train` "
            "and scripts/train.py hide it. It can still break the `composer` launcher: use python or torchrun.",
            fixes.uninstall_te(facts),
        )


def _packages(facts: Facts) -> Iterator[Finding]:
    parts = {name: package for name, package in facts.packages.items() if name.startswith(TE)}
    is_wheel = TE in parts and parts[TE].pure_python
    if not is_wheel and parts.keys() <= {TE}:
        return  # A source build is one package that holds everything.
    lacks = []
    if not _cores(facts):
        lacks.append("its core library")
    if f"{TE}-torch" not in parts:
        lacks.append("its torch extension")
    found = ", ".join(f"{name} {package.version}" for name, package in parts.items())
    if not is_wheel:
        message = f"Parts of TE's wheels are installed without their meta package: {found}."
    elif lacks:
        message = f"TE lacks {' and '.join(lacks)}: only {found} is installed."
    elif len({package.version for package in parts.values()}) > 1:
        message = f"TE's packages are of different releases: {found}."
    else:
        return
    yield Finding("te-packages", "error", message, fixes.install_te(facts))


def _cuda_major(facts: Facts) -> Iterator[Finding]:
    cores, cuda = _cores(facts), facts.torch.cuda
    if len(cores) > 1:
        message = f"Both {' and '.join(cores)} are installed, and one overwrites the other's files."
    elif cores and cuda and cores != [f"{TE}-cu{fixes.cuda_major(facts)}"]:
        message = f"{cores[0]} is installed, and torch is built for CUDA {cuda}."
    elif facts.version(f"{TE}-cu12") == Version("2.6.0") and (TE not in facts.imports or facts.failure(TE)):
        message = f"The {TE}-cu12 2.6.0 wheel asks for CUDA 13's libraries."
    else:
        return
    yield Finding("te-cuda-major", "error", message, fixes.install_te(facts))


def _import(facts: Facts) -> Iterator[Finding]:
    failure = facts.failure(TE)
    if not failure:
        return
    message, fix = f"Transformer Engine can't be imported: {failure}.", fixes.install_te(facts)
    library = re.search(r"lib(?:cublas|cublasLt|cudart|nvrtc)\.so\.([0-9]+)", failure)
    if _NEEDS_DRIVER.search(failure) and (facts.assumed or not facts.driver):
        yield Finding("not-checked", "info", f"TE's import was not checked, as it needs a driver: {failure}.")
        return
    if library and library[1] != fixes.cuda_major(facts):
        yield Finding("te-cuda-major", "error", f"{message} torch is built for CUDA {facts.torch.cuda}.", fix)
        return
    if "flash_attn" in failure:
        message += f" TE imports {FLASH}, which is the broken one."
        fix = fixes.install_flash(facts, rebuild=True)
    elif re.search(r"libcudnn\S*: (cannot open|undefined symbol)|cudnn shared object not found", failure):
        folder = facts.tools.wheel("cudnn")
        fix = fixes.use_cudnn(folder) if folder else f"pip install nvidia-cudnn-cu{fixes.cuda_major(facts)}"
    elif "cudart shared object not found" in failure and (nvrtc := facts.tools.wheel("cuda_nvrtc")):
        # TE looks for that wheel under a wrong name, but only when it has found no NVRTC outside the wheels.
        message += " With no CUDA toolkit, TE does not find the runtime in CUDA 12's wheels. A reinstall won't help."
        fix = f"export NVRTC_HOME={shlex.quote(nvrtc)}"
    elif re.search(r"undefined symbol: cublas", failure):
        message += " Its core needs a later cuBLAS than torch loads."
    elif "undefined symbol" in failure:
        message += f" {fixes.torch_abi(facts)}"
    yield Finding("te-import", "error", message, fix)


def _can_install(facts: Facts) -> Iterator[Finding]:
    """What would stop the suggested install, which compiles the torch extension."""
    tools, cuda, glibc = facts.tools, facts.torch.cuda, data()["te"]["glibc"]
    if tools.glibc and before(tools.glibc, glibc):
        message = f"TE's core wheel needs glibc {glibc}, and this system has {tools.glibc}."
        yield Finding("te-glibc", "warning", message, "Use a newer system image, or build TE from source.")
    for obstacle, fix in obstacles(tools, cuda):
        yield Finding("te-build-tools", "warning", f"TE's install compiles an extension. {obstacle}", fix)


def _cores(facts: Facts) -> list[str]:
    return [name for name in facts.packages if name.startswith(f"{TE}-cu")]
