"""Rules on torch, Composer, triton and torchao."""

import shlex
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from composer_ext.environment.compatibility import before, data, fitting, row_for, series
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.findings import Finding, Severity
from composer_ext.environment.rules.fixes import install_torch, newest_stack, suggested
from composer_ext.environment.rules.flash import flash_in_use
from composer_ext.environment.run_spec import FP8_KEY, RunSpec
from composer_ext.errors import install_command


def used(facts: Facts, job: RunSpec) -> set[str]:
    """The libraries that this job would import."""
    libraries = {
        "torch": True,
        TE: job.needs(TE),
        FLASH: flash_in_use(facts, job),
        "triton": job.uses_inductor and facts.on_gpu,
        "torchao": job.needs("torchao"),
    }
    return {name for name, is_used in libraries.items() if is_used}


def torch(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if failure := _fault(facts, "torch"):
        yield Finding("torch-import", "error", failure, install_torch(facts))


def composer(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    name = "mosaicml" if "mosaicml" in facts.packages else "composer"
    version, torch_version = facts.version(name), facts.version("torch")
    if not version or before(version, suggested("mosaicml")):
        message = f"This package needs Composer {suggested('mosaicml')}, and {version or 'none'} is installed."
        yield Finding("composer-version", "error", message, install_command())
    # Composer's own pin on torch is not judged: the installer sets it aside, and we support what lies past it.
    if torch_version and before(torch_version, suggested("torch")):
        message = f"This package needs torch {suggested('torch')} or later, and {torch_version} is installed."
        yield Finding("composer-version", "warning", message, install_torch(facts))
    pin = _requirement(facts, "torchvision", "torch")
    if (
        pin
        and torch_version
        and not any(pin.specifier.contains(it) for it in (torch_version, torch_version.base_version))
    ):
        message = (
            f"torchvision {facts.version('torchvision')} asks for torch{pin.specifier}, and {torch_version} is here. "
            "Composer imports torchvision, which can then fail."
        )
        yield Finding("composer-version", "warning", message, f"pip uninstall -y torchvision && {install_command()}")


def triton(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    compiles = "triton" in used(facts, job)
    if not compiles and not (job.needs(TE) and facts.on_gpu):  # TE imports triton, and seldom runs it.
        return
    pin = _requirement(facts, "torch", "triton") or _requirement(facts, "torch", "pytorch-triton")
    wanted = shlex.quote(f"{pin.name}{pin.specifier}") if pin else "triton"
    fix = f"pip install --force-reinstall --no-deps {wanted}"
    if compiles and (failure := _fault(facts, "triton")):
        yield Finding("triton-import", "error", f"{failure} Compiled blocks need it.", fix)
    version = facts.version(pin.name) if pin else None
    if pin and version and not pin.specifier.contains(version, prereleases=True):
        same_series = any(series(bound.version) == series(version) for bound in pin.specifier)
        severity: Severity = "error" if compiles and not same_series else "warning"
        message = f"torch {facts.version('torch')} pins {pin.name}{pin.specifier}, and {version} is installed."
        yield Finding("triton-version", severity, message, fix)


def compiler(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if job.uses_inductor and not facts.tools.compiler:
        severity: Severity = "warning" if facts.on_gpu else "error"  # On a GPU, a plain C compiler is enough.
        fix = f"apt-get install g++, or set `{FP8_KEY}.compile=false`."
        yield Finding("compiler-missing", severity, "Blocks are compiled, and no C++ compiler is on PATH.", fix)


def torchao(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if "torchao" not in used(facts, job):
        return
    version, torch_version, known = facts.version("torchao"), facts.version("torch"), data()["torchao"]
    copies = known["weight_copies"]
    works = row_for(known["for_torch_since"], torch_version or suggested("torch"))
    old_torch = not torch_version or before(torch_version, copies["torch_below"])
    wanted = fitting("torchao", torch_version or suggested("torch"))
    fix = f"pip install --force-reinstall --no-deps {shlex.quote(wanted)}"
    if failure := _fault(facts, "torchao"):
        yield Finding("torchao-import", "error", failure, fix)
    elif version and not SpecifierSet(works).contains(version.base_version):
        message = f"torch {torch_version} is known to work with torchao{works}, and {version} is installed."
        yield Finding("torchao-version", "warning", message, fix)
    elif version and old_torch and job.uses_inductor and not before(version, copies["torchao_since"]):
        message = (
            f"Compiled on torch {torch_version}, torchao {version} keeps an unsharded FP8 copy of every weight "
            "for backward. That has caused allocation retries and a fourfold slowdown."
        )
        yield Finding("torchao-version", "warning", message, fix)


def torchao_recipe(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    """Only the real kernels need a late release."""
    first, version = data()["recipes"][job.recipe].get("torchao"), facts.version("torchao")
    if job.needs("torchao") and job.needs_fp8_gpu and first and version and before(version, first):
        wanted = Requirement(fitting("torchao", facts.version("torch")))
        fix = f"pip install --no-deps torchao=={first}" if wanted.specifier.contains(first) else newest_stack()
        message = f"The {job.recipe} recipe needs torchao {first} on a GPU, and {version} is installed."
        yield Finding("torchao-version", "error", message, fix)


def newer_releases(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    for name, newest in data()["newest"].items():
        version = facts.version(name)
        if version and name in {"mosaicml", *used(facts, job), *job.libraries} and series(version) > series(newest):
            message = f"{name} {version} is newer than the checker's data, which ends at {newest}."
            yield Finding("newer-release", "warning", message, "Try it first: composer-ext check YAML --probe")


def _fault(facts: Facts, library: str) -> str | None:
    if library not in facts.present:
        return f"{library} is not installed."
    failure = facts.failure(library)
    return f"{library} can't be imported: {failure}." if failure else None


def _requirement(facts: Facts, package: str, needed: str) -> Requirement | None:
    """What `package`'s own metadata asks of `needed`."""
    lines = facts.packages[package].requires if package in facts.packages else ()
    found = (Requirement(line) for line in lines if line.startswith(needed) and "extra" not in line)
    return next((requirement for requirement in found if requirement.name == needed), None)
