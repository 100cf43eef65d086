"""The commands that install composer-ext on a machine: a pure function of what is there and what was asked for.

pip can't set aside a dependency's pins, and uv can, by overrides. An override that applies to no platform takes a
package out of the resolution altogether. That is how torch, its CUDA wheels and a container's builds are left alone.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from composer_ext.environment.compatibility import (
    FLASH,
    TE,
    before,
    data,
    fitting,
    fitting_flash,
    fitting_te,
    release,
    series,
)
from composer_ext.environment.toolchain import Tools, obstacles
from composer_ext.errors import ComposerExtError

_LEFT_ALONE = re.compile(
    rf"torch|torchvision|(pytorch-)?triton|{TE}.*|{FLASH}.*|cuda-(toolkit|bindings)"
    r"|nvidia-(?!ml-py|cudnn-frontend|cutlass-dsl).+"  # Those three are our dependencies or TE's, not torch's.
)
_BUILD_TOOLS = ("setuptools", "wheel", "ninja")


@dataclass(frozen=True)
class Request:
    clone: str
    te: bool = False
    flash: bool = False
    extras: tuple[str, ...] = ()


@dataclass(frozen=True)
class Machine:
    python: str
    uv: tuple[str, ...]
    """The command that runs uv."""
    versions: Mapping[str, str]
    """Every installed distribution."""
    cuda: str | None = None
    tools: Tools = field(default_factory=Tools)
    torchvision_pin: str = ""
    """What the installed torchvision asks of torch, such as `==2.7.0` or `>=2.14.0`."""
    has_gpu: bool = False
    cpath: str = ""


@dataclass(frozen=True)
class Step:
    purpose: str
    command: Sequence[str] = ()
    """Empty where there is only something to say."""
    variables: Mapping[str, str] = field(default_factory=dict)
    input_lines: Sequence[str] = ()

    def as_shell(self) -> str:
        words = [*(f"{name}={shlex.quote(value)}" for name, value in self.variables.items()), shlex.join(self.command)]
        if self.input_lines:
            words.insert(0, f"printf '%s\\n' {shlex.join(self.input_lines)} |")
        return " ".join(words)


def newest_torch(machine: Machine) -> Step:
    command = [*machine.uv, "pip", "install", "--python", machine.python, "torch", "torchvision"]
    return Step("There is no torch here, so install the newest. The other steps depend on which that is.", command)


def plan(request: Request, machine: Machine) -> list[Step]:
    """The steps for a machine that has torch. It raises if any of them is bound to fail."""
    torch = machine.versions["torch"]
    if before(torch, oldest := data()["suggested"]["torch"]):
        raise ComposerExtError(
            f"torch {torch} is too old.",
            f"composer-ext needs {oldest} or later, and the installer never changes the torch that is there.",
            "Upgrade torch, or run the installer in an empty environment, where it takes the newest.",
            id="install-torch-old",
        )
    builds_te = request.te and TE not in machine.versions
    builds_flash = request.flash and FLASH not in machine.versions
    if builds_te or builds_flash:
        _require_toolchain(machine, builds_te)
    te = fitting_te(machine.versions, machine.cuda) if builds_te else None
    steps = [*_torchvision(machine)]
    purpose = f"Install composer-ext and Composer beside torch {torch}, which stays as it is."
    steps.append(_install(purpose, request, machine, _BUILD_TOOLS if builds_te or builds_flash else ()))
    for name, asked in ((TE, request.te), (FLASH, request.flash)):
        if asked and name in machine.versions:
            steps.append(Step(f"Keep {name} {machine.versions[name]}. To have another, uninstall it first."))
    if te:
        steps.append(_build_te(request, machine, te))
    if builds_flash:
        steps.append(_build_flash(request, machine, fitting_flash(te or machine.versions.get(TE))))
    return [*steps, _check(request, machine)]


def _require_toolchain(machine: Machine, for_te: bool) -> None:
    missing = list(obstacles(machine.tools, machine.cuda))
    if not machine.cuda:
        missing = [(f"torch {machine.versions['torch']} is built without CUDA.", "Install a CUDA build of torch.")]
    floor, glibc = data()["te"]["glibc"], machine.tools.glibc
    if for_te and glibc and before(glibc, floor):
        missing.append((f"TE's core wheel needs glibc {floor}, and this system has {glibc}.", "Use a newer image."))
    if missing:
        causes, fixes = zip(*missing, strict=True)
        without = "Or build nothing, and train in FP8 with `algorithms.fp8_ckpt.fp8.backend=torchao`."
        raise ComposerExtError(
            f"{'Transformer Engine' if for_te else FLASH} can't be built here.",
            "\n".join(causes),
            "\n".join([*fixes, without]),
            id="install-build-tools",
        )


def _torchvision(machine: Machine) -> Iterator[Step]:
    """Composer imports torchvision, which must be built for the same torch."""
    torch, pin = machine.versions["torch"], machine.torchvision_pin
    fits = release(torch) == release(pin[2:]) if pin.startswith("==") else release(torch) >= release(pin[2:])
    if "torchvision" in machine.versions and fits:
        return
    command = [*machine.uv, "pip", "install", "--python", machine.python, "--no-deps", fitting("torchvision", torch)]
    # Such a torch came from PyTorch's own index, and the default build of torchvision may not load beside it.
    if build := re.search(r"\+(cpu|cu[0-9]+|rocm[0-9.]+|xpu)$", torch):
        command.append(f"--torch-backend={build[1]}")
    yield Step("Install the torchvision that fits this torch. Composer imports it.", command)


def _install(
    purpose: str,
    request: Request,
    machine: Machine,
    arguments: Sequence[str],
    variables: Mapping[str, str] | None = None,
    without: Sequence[str] = (),
) -> Step:
    """Every step names the project, so that no later one breaks its pins or Composer's."""
    torch = machine.versions["torch"]
    kept = {"torchvision", *without, *filter(_LEFT_ALONE.fullmatch, machine.versions)}
    overrides = [fitting("torchao", torch), fitting("transformers", torch)]
    overrides += [f'{name}; os_name == "kept"' for name in sorted(kept)]
    project = f"{request.clone}[{','.join(request.extras)}]" if request.extras else request.clone
    command = [*machine.uv, "pip", "install", "--python", machine.python, "--override", "/dev/stdin"]
    return Step(purpose, [*command, "--editable", project, *arguments], variables or {}, overrides)


def _build_te(request: Request, machine: Machine, version: str) -> Step:
    major = series(machine.cuda)[0]
    variables = {
        **_build_variables(machine),
        # Expert parallelism needs headers that torch 2.7 lacks, and nothing here uses it.
        "NVTE_WITH_NCCL_EP": "0",
        "NVTE_PYTORCH_FORCE_BUILD": "TRUE",
    }
    return _install(
        f"Build Transformer Engine {version} for CUDA {major}. That takes about 20 CPU-minutes, with no output.",
        request,
        machine,
        [*_against_this_torch(f"{TE}-torch"), f"{TE}[pytorch,core_cu{major}]=={version}"],
        variables,
        # The extension's published metadata asks for CUDA 13's core, which would overwrite CUDA 12's.
        without=[f"{TE}-cu13"] if major == 12 else [],
    )


def _build_flash(request: Request, machine: Machine, version: str) -> Step:
    variables, glibc = _build_variables(machine), machine.tools.glibc
    how = "It fetches a prebuilt wheel if there is one for this torch, and otherwise compiles for hours."
    if glibc and before(glibc, floor := data()["flash"]["prebuilt_glibc"]):
        variables["FLASH_ATTENTION_FORCE_BUILD"] = "TRUE"
        how = f"Its prebuilt wheels need glibc {floor}, and this system has {glibc}, so it compiles for hours."
    arguments = [*_against_this_torch(FLASH), f"{FLASH}=={version}"]
    return _install(f"Install {FLASH} {version}. {how}", request, machine, arguments, variables)


def _against_this_torch(package: str) -> list[str]:
    # A cache may hold the same release, built against another torch.
    return ["--no-cache", "--no-build-isolation-package", package]


def _build_variables(machine: Machine) -> dict[str, str]:
    folders = filter(None, [*machine.tools.include_folders, machine.cpath])
    return {"CUDA_HOME": str(machine.tools.toolkit), "CPATH": os.pathsep.join(folders)}


def _check(request: Request, machine: Machine) -> Step:
    # With no YAML, the check judges a run on TE, and flash-attn if it is there, and has no fallback to hide a fault.
    if request.te:
        arguments = []
    elif request.flash:
        arguments = ["algorithms.fp8_ckpt.fp8.backend=none"]
    else:
        arguments = ["quickstart"]
    if (request.te or request.flash) and not machine.has_gpu:
        arguments += ["--gpu", "h100"]
    return Step("Check the result.", [machine.python, "-m", "composer_ext.cli.main", "check", *arguments])
