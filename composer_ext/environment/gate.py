"""The check inside a Trainer, where all ranks must reach one verdict."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.options import CheckOptions, Options
from composer_ext.environment.collect import collect
from composer_ext.environment.findings import Finding, as_error, errors, known_ids
from composer_ext.environment.layers import candidates_of, chosen
from composer_ext.environment.run_spec import Layer, RunSpec
from composer_ext.environment.verdict import examine
from composer_ext.errors import ComposerExtError, warn

if TYPE_CHECKING:
    from torch import nn

PROBLEM = "This run can't work here."


def waivers(options: Options | None) -> frozenset[str]:
    return known_ids(options.check.waive if options and isinstance(options.check, CheckOptions) else ())


def admit(options: Options, device_type: str, model: "nn.Module | None" = None) -> Options:
    """The options to run with: on the fallback, if any rank needs it. Every rank must call this."""
    if options.check is False and options.fp8.fallback is None:
        return options
    job = RunSpec(options, layers=_convertible(model, options) if model is not None and device_type == "cuda" else None)
    return agree(job, device_type, waivers(options), enforce=options.check is not False).options


def compiled_if_possible(options: Options, model: "nn.Module") -> Options:
    """For a run on a GPU: `compile: auto` turned on where it pays, unless this machine can't compile."""
    from composer_ext.core.fusion.compile_around import compiled_where_it_pays  # It imports torch.

    if (compiled := compiled_where_it_pays(options, model)) is options:
        return options
    try:
        return admit(compiled, "cuda", model)
    except ComposerExtError as error:
        warn(f"The blocks are not compiled, and so run slower. {error.cause} {error.fix}", id="not-compiled")
        return options


def agree(
    job: RunSpec, device_type: str, waive: Collection[str], *, enforce: bool = True, said: set[Finding] | None = None
) -> RunSpec:
    """Judge the job on every rank, and raise the same error on all, or return the job that all will run.

    `said` holds the warnings already given, for a caller that checks more than once.
    """
    from composer_ext.environment import ranks  # It imports torch, which `preflight` must not.

    def judged(job: RunSpec) -> list[ranks.Report]:
        return ranks.gather(ranks.report(lambda: examine(collect(device_type=device_type), job, waive)))

    reports, fallback = judged(job), job.options.fp8.fallback
    reasons = [finding for finding in ranks.merged(reports, waive) if finding.id == "fallback"]
    if fallback and fallback != job.backend and any(report.backend == fallback for report in reports):
        job = job.on_backend(fallback)
        if any(report.backend != fallback for report in reports):
            reports = judged(job)
    findings = list(dict.fromkeys([*reasons, *ranks.merged(reports, waive)])) if enforce else reasons
    said = set() if said is None else said
    announce(finding for finding in findings if finding not in said)
    said.update(findings)
    if errors(findings):
        raise as_error(PROBLEM, errors(findings))
    return job


def _convertible(model: "nn.Module", options: Options) -> tuple[Layer, ...] | None:
    """Only for the rules on speed. What can't be converted is for the conversion to report, which knows the blocks."""
    multiple = alignment(options.fp8.recipe)
    with suppress(ComposerExtError):
        layers = chosen(candidates_of(model), options.fp8)
        return tuple(layer for layer in layers if layer.fits(multiple)) or None
    return None


def announce(findings: Iterable[Finding]) -> None:
    if os.environ.get("RANK", "0") == "0":
        for finding in findings:
            if finding.severity == "warning":
                warn(f"{finding.message} {finding.fix}".strip(), id=finding.id)
