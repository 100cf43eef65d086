"""Which package an import failed in, and what that package lacks."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from composer_ext.environment.facts import Culprit
from composer_ext.environment.isolation import Raised

# The installer sets these pins aside on purpose.
_LIFTED = {("mosaicml", "torch"), ("mosaicml", "torchvision"), ("mosaicml-streaming", "transformers")}


def blame(raised: Raised) -> Culprit | None:
    """The innermost library that was being imported, or else the one that is not there."""
    modules = [_top_level(Path(file)) for file in raised.importing]
    module = next((name for name in modules if name not in (None, "composer_ext", *sys.stdlib_module_names)), None)
    if module is None:
        return Culprit(raised.absent_module.partition(".")[0], absent=True) if raised.absent_module else None
    name = metadata.packages_distributions().get(module, [module])[0].replace("_", "-")
    version = _version(name)
    return Culprit(name, version, tuple(_unmet(name)) if version else ())


def _top_level(file: Path) -> str | None:
    roots = [root for root in (Path(entry).absolute() for entry in sys.path) if root in file.parents]
    return file.relative_to(max(roots)).parts[0].removesuffix(".py") if roots else None


def _unmet(package: str) -> Iterator[tuple[str, str | None]]:
    for line in metadata.requires(package) or ():
        with suppress(InvalidRequirement):
            needed = Requirement(line)
            if (package, needed.name) in _LIFTED or (needed.marker and not needed.marker.evaluate({"extra": ""})):
                continue
            version = _version(needed.name)
            if not version or not needed.specifier.contains(version, prereleases=True):
                yield f"{needed.name}{needed.specifier}", version


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
