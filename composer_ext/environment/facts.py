"""What the rules know of a machine. Plain data: `collect` fills it in, and tests write it by hand."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from packaging.version import Version

from composer_ext.environment.compatibility import FLASH as FLASH
from composer_ext.environment.compatibility import TE as TE
from composer_ext.environment.toolchain import Tools

COMPOSER = "composer"
"""In `Facts.imports`, it stands for Composer and all else that a run imports at its start."""


@dataclass(frozen=True)
class Package:
    version: Version
    requires: tuple[str, ...] = ()
    pure_python: bool = True
    """Tells TE's meta package, which holds no binary, from a source build."""


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Torch:
    cuda: str | None = None
    cudnn: str | None = None
    cxx11_abi: bool | None = None
    location: str = ""


@dataclass(frozen=True)
class Culprit:
    """The package that an import failed in, or failed for want of."""

    name: str
    version: str | None = None
    unmet: tuple[tuple[str, str | None], ...] = ()
    """Its requirements that are not met, each with the version that is installed."""
    absent: bool = False


@dataclass(frozen=True)
class Import:
    """The outcome of importing one library."""

    failure: str | None = None
    loaded: tuple[str, ...] = ()
    """Paths of the cuDNN and CUDA runtime libraries that were then in memory."""
    culprit: Culprit | None = None


@dataclass(frozen=True)
class Facts:
    packages: Mapping[str, Package]
    present: frozenset[str]
    """The libraries that an import would find, with or without metadata."""
    torch: Torch
    devices: tuple[Device, ...] | None
    """The GPUs that the run would use. None until torch has been asked."""
    driver: str | None = None
    assumed: bool = False
    """The devices come from `--gpu`, and are on another machine."""
    world_size: int = 1
    local_ranks: int = 1
    imports: Mapping[str, Import] = field(default_factory=dict)
    tools: Tools = field(default_factory=Tools)
    path_faults: Mapping[str, str] = field(default_factory=dict)
    """For each YAML key whose path is of no use, why."""

    def version(self, name: str) -> Version | None:
        return self.packages[name].version if name in self.packages else None

    @property
    def versions(self) -> dict[str, str]:
        return {name: str(package.version) for name, package in self.packages.items()}

    def failure(self, library: str) -> str | None:
        return self.imports.get(library, Import()).failure

    @property
    def on_gpu(self) -> bool:
        return self.devices != ()

    @property
    def capabilities(self) -> set[tuple[int, int]]:
        return {device.capability for device in self.devices or ()}
