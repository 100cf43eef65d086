"""Rules on flash-attn."""

import operator
from collections.abc import Iterator

from packaging.specifiers import Specifier
from packaging.version import Version

from composer_ext.environment.compatibility import before, data, row_for, series
from composer_ext.environment.facts import FLASH, Facts
from composer_ext.environment.findings import Finding, Severity
from composer_ext.environment.rules.fixes import install_flash, install_te, torch_abi
from composer_ext.environment.rules.te_release import te_in_use
from composer_ext.environment.run_spec import RunSpec

# TE compares Version objects. A pip specifier would ignore a local suffix, which TE does not.
_COMPARE = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "!=": operator.ne}


def flash_in_use(facts: Facts, job: RunSpec) -> bool:
    return (job.flash or job.picks_attention) and facts.on_gpu and _obstacle(facts, job) is None


def attention(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not facts.on_gpu or not (job.flash or flash_in_use(facts, job)):
        return
    if obstacle := _obstacle(facts, job):
        yield obstacle
    elif failure := facts.failure(FLASH):
        message = f"flash-attn can't be imported: {failure}."
        if facts.assumed and "libcuda.so" in failure:
            yield Finding(
                "not-checked", "info", f"flash-attn's import was not checked, as it needs a driver: {failure}."
            )
            return
        if "undefined symbol" in failure:
            message += f" {torch_abi(facts)}"
        elif "GLIBC_" in failure:
            floor, glibc = data()["flash"]["prebuilt_glibc"], facts.tools.glibc
            message += f" Its prebuilt wheels need glibc {floor}, and this system has {glibc}."
        if not job.flash:
            message += " The run stops if the model picks it, which it does where cuDNN's attention can't be used."
        yield Finding("flash-import", "error" if job.flash else "warning", message, install_flash(facts, rebuild=True))


def te_range(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    te, flash, known = te_in_use(facts, job), facts.version(FLASH), data()["te"]
    if not te:
        return
    bounds = list(row_for(known["flash_since"], te))
    if not before(te, "1.14") and any(major >= 10 for major, _ in facts.capabilities):
        bounds[0] = f">={known['flash_min_on_blackwell']}"
    required = before(te, known["flash_optional"])
    fits = flash and all(_COMPARE[bound.operator](flash, Version(bound.version)) for bound in map(Specifier, bounds))
    if not fits and (flash or required):
        severity: Severity = "error" if required else "warning"
        message = f"TE {te} accepts flash-attn {', '.join(bounds)}, and {flash or 'none'} is installed."
        if flash and (flash.local or flash.post):
            message += " TE counts a suffix as a later version."
        if not required:
            message += " This matters only to TE's own attention, not to its linear layers."
        # The installer has no flash-attn for a TE so old that it accepts none that the models here can use.
        too_old = before(Specifier(bounds[1]).version, data()["flash"]["oldest"])
        yield Finding("flash-version", severity, message, install_te(facts) if too_old else install_flash(facts))


def _obstacle(facts: Facts, job: RunSpec) -> Finding | None:
    """Why the model will use SDPA although it asks for flash-attn."""
    limits, version = data()["flash"], facts.version(FLASH)
    instead, accept = "so attention runs on torch's SDPA.", "To accept that, waive flash-unsupported."
    if job.head_size and job.head_size > limits["head_size"]:
        message = f"The head size is {job.head_size}, above flash-attn's {limits['head_size']}, {instead}"
        return Finding("flash-unsupported", "warning", message, f"Use more heads. {accept}")
    if any(capability < series(limits["capability"]) for capability in facts.capabilities):
        message = f"flash-attn needs compute capability {limits['capability']}, {instead}"
        return Finding("flash-unsupported", "warning", message, accept)
    if not version:
        return Finding("flash-missing", "warning", f"flash-attn is not installed, {instead}", install_flash(facts))
    if before(version, limits["oldest"]):
        message = f"flash-attn {version} is older than {limits['oldest']}, {instead}"
        return Finding("flash-version", "warning", message, install_flash(facts))
    return None
