"""Gather facts from package metadata, NVML and the file system. Nothing here imports torch."""

import os
from contextlib import suppress
from importlib import metadata

import pynvml
from packaging.version import InvalidVersion, Version

from composer_ext.environment.facts import FLASH, TE, Device, Facts, Package, Torch
from composer_ext.environment.gpus import GPU
from composer_ext.environment.imports import MODULES, is_present
from composer_ext.environment.toolchain import find_tools, torch_cuda

_PACKAGES = (
    *("torch", "torchvision", "mosaicml", "composer", "torchao", "triton", "pytorch-triton", FLASH),
    *(TE, f"{TE}-cu12", f"{TE}-cu13", f"{TE}-torch"),
    *("transformers", "nvidia-cublas", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)


def collect(*, gpu: GPU | None = None, world_size: int | None = None, device_type: str | None = None) -> Facts:
    """The facts that cost no import. `gpu` stands in for this machine's devices, and `device_type` is a Trainer's."""
    driver, cuda = None if gpu else _driver(), torch_cuda()
    devices: tuple[Device, ...] | None = None
    if gpu:
        devices = (Device(gpu.title, gpu.capability),)
    elif device_type not in (None, "cuda"):
        devices = ()
    return Facts(
        packages={name: package for name in _PACKAGES if (package := _package(name))},
        present=frozenset(filter(is_present, MODULES)),
        torch=Torch(cuda=cuda),
        devices=devices,
        driver=driver,
        assumed=gpu is not None,
        world_size=world_size or int(os.environ.get("WORLD_SIZE") or 1),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
        tools=find_tools(cuda),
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


def _driver() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    return None
