"""Gather facts from package metadata, NVML and the file system. Nothing here imports torch."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pynvml
from packaging.version import InvalidVersion, Version

from composer_ext.environment.facts import FLASH, TE, Device, Facts, Package, Tools, Torch
from composer_ext.environment.gpus import GPU
from composer_ext.environment.imports import MODULES, is_present

_PACKAGES = (
    *("torch", "torchvision", "mosaicml", "composer", "torchao", "triton", "pytorch-triton", FLASH),
    *(TE, f"{TE}-cu12", f"{TE}-cu13", f"{TE}-torch"),
)


def collect(*, gpu: GPU | None = None, world_size: int | None = None, device_type: str | None = None) -> Facts:
    """The facts that cost no import. `gpu` stands in for this machine's devices, and `device_type` is a Trainer's."""
    driver = None if gpu else _driver()
    devices: tuple[Device, ...] | None = None
    if gpu:
        devices = (Device(gpu.title, gpu.capability),)
    elif device_type not in (None, "cuda"):
        devices = ()
    return Facts(
        packages={name: package for name in _PACKAGES if (package := _package(name))},
        present=frozenset(filter(is_present, MODULES)),
        torch=Torch(cuda=_torch_cuda()),
        devices=devices,
        driver=driver,
        assumed=gpu is not None,
        world_size=world_size or int(os.environ.get("WORLD_SIZE") or 1),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
        tools=_tools(),
    )


def _package(name: str) -> Package | None:
    try:
        found = metadata.distribution(name)
        fields = found.metadata
        version = Version(fields["Version"] or "")
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None
    pure_python = "root-is-purelib: true" in (found.read_text("WHEEL") or "").lower()
    return Package(version, tuple(fields.get_all("Requires-Dist") or ()), pure_python)


def _torch_cuda() -> str | None:
    """torch.version.cuda, read as text so that it is known even where torch can't be imported."""
    match = re.search(r"^cuda\b.*= *['\"]([0-9.]+)", _read(_folder("torch"), "version.py"), re.MULTILINE)
    return match[1] if match else None


def _driver() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    return None


def _tools() -> Tools:
    variable = os.environ.get
    toolkit = Path(variable("CUDA_HOME") or variable("CUDA_PATH") or "/usr/local/cuda")
    pip_cudnn = _folder("nvidia", "cudnn")
    roots = filter(None, [variable("CUDNN_PATH"), variable("CUDNN_HOME"), toolkit, "/usr"])
    compilers = [variable("CXX", "").partition(" ")[0], "c++", "g++", "clang++"]
    libc, libc_version = platform.libc_ver()
    return Tools(
        nvcc=_nvcc(shutil.which("nvcc", path=toolkit / "bin") or shutil.which("nvcc")),
        compiler=any(map(shutil.which, filter(None, compilers))),
        glibc=libc_version if libc == "glibc" else None,
        pip_cudnn=str(pip_cudnn) if pip_cudnn else None,
        cudnn_header=any(
            os.path.exists(Path(root, "include", folder, "cudnn.h"))  # noqa: PTH110, as Path.exists can raise
            for root in roots
            for folder in ("", f"{platform.machine()}-linux-gnu")
        ),
    )


def _nvcc(program: str | None) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output([program, "--version"], text=True, timeout=5) if program else ""
        if match := re.search(r"release ([0-9]+\.[0-9]+)", output):
            return match[1]
    return None


def _folder(package: str, inside: str = "") -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = [Path(root, inside) for root in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.is_dir, folders), None)


def _read(folder: Path | None, name: str) -> str:
    return (folder / name).read_text(encoding="utf-8") if folder and (folder / name).is_file() else ""
