"""The check as a run meets it: once before Composer is imported, and once inside the Trainer."""

import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from composer_ext.environment.collect import collect
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.findings import Finding, as_error, errors, known_ids, with_yaml
from composer_ext.environment.imports import hide, with_imports
from composer_ext.environment.job import FP8_KEY, Job, Layer
from composer_ext.environment.layers import chosen, linears_of
from composer_ext.environment.rules import judge, judge_backend
from composer_ext.environment.verdict import Verdict, examine
from composer_ext.errors import ComposerExtError, warn
from composer_ext.options import CheckOptions, Options, alignment

if TYPE_CHECKING:
    from torch import nn

    from composer_ext.config.run import RunConfig

_PROBLEM = "This run can't work here."


def waivers(options: Options | None) -> frozenset[str]:
    return known_ids(options.check.waive if options and isinstance(options.check, CheckOptions) else ())


def yaml_waivers(config: "RunConfig") -> frozenset[str]:
    """fp8_ckpt's waivers or, in a run without it, the callback's."""
    if config.fp8_ckpt:
        return waivers(config.fp8_ckpt)
    return known_ids(config.callbacks.get("environment_check", {}).get("waive", ()))


def admit(options: Options, device_type: str, model: "nn.Module | None" = None) -> Options:
    """The options to run with: on the fallback, if any rank needs it. Every rank must call this."""
    if options.check is False and options.fp8.fallback is None:
        return options
    job = Job(options, layers=_convertible(model, options) if model is not None and device_type == "cuda" else None)
    return agree(job, device_type, waivers(options), enforce=options.check is not False).options


def agree(
    job: Job, device_type: str, waive: Collection[str], *, enforce: bool = True, said: set[Finding] | None = None
) -> Job:
    """Judge the job on every rank, and raise the same error on all, or return the job that all will run.

    `said` holds the warnings already given, for a caller that checks more than once.
    """
    from composer_ext.environment import ranks  # It imports torch, which `preflight` must not.

    def judged(job: Job) -> list[ranks.Report]:
        return ranks.gather(ranks.report(lambda: examine(collect(device_type=device_type), job, waive)))

    reports, fallback = judged(job), job.options.fp8.fallback
    reasons = [finding for finding in ranks.merged(reports, waive) if finding.id == "fallback"]
    if fallback and fallback != job.backend and any(report.backend == fallback for report in reports):
        job = job.on_backend(fallback)
        if any(report.backend != fallback for report in reports):
            reports = judged(job)
    findings = list(dict.fromkeys([*reasons, *ranks.merged(reports, waive)])) if enforce else reasons
    said = set() if said is None else said
    _announce(finding for finding in findings if finding not in said)
    said.update(findings)
    if errors(findings):
        raise as_error(_PROBLEM, errors(findings))
    return job


def preflight(config: "RunConfig", path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Stop a run that can't work, and hide a broken Transformer Engine from one that does not need it."""
    from composer_ext.environment.from_config import examine_config

    options = config.fp8_ckpt
    if options and options.check is False:
        if options.fp8.backend != "te" or options.fp8.fallback:
            _hide_if_broken(with_imports(collect(), [TE]))
        return
    verdict = examine_config(config, collect(), yaml_waivers(config))
    arguments = [str(path), *overrides]
    if stopping := errors(verdict.findings):
        raise as_error(_PROBLEM, with_yaml(stopping, arguments), _way_out(verdict, arguments))
    # fp8_ckpt says the rest itself, once the ranks can agree on it.
    uses_te = verdict.job.backend == "te"
    seen_later = verdict.facts if uses_te else replace(verdict.facts, imports={})
    later = judge(seen_later, Job(verdict.job.options, layers=verdict.job.layers)) if options else []
    _announce(found for found in verdict.findings if found not in later and found.id not in ("fallback", "config"))
    if not uses_te:
        _hide_if_broken(verdict.facts)


def _convertible(model: "nn.Module", options: Options) -> tuple[Layer, ...] | None:
    """Only for the rules on speed. What can't be converted is for the conversion to report, which knows the blocks."""
    multiple = alignment(options.fp8.recipe)
    with suppress(ComposerExtError):
        layers = chosen(linears_of(model.named_modules()), options.fp8)
        return tuple(layer for layer in layers if layer.fits(multiple)) or None
    return None


def _hide_if_broken(facts: Facts) -> None:
    if facts.failure(TE):
        hide(TE)


def _announce(findings: Iterable[Finding]) -> None:
    if os.environ.get("RANK", "0") == "0":
        for finding in findings:
            if finding.severity == "warning":
                warn(str(finding))


def _way_out(verdict: Verdict, arguments: list[str]) -> str:
    """Commands that do run on this machine."""
    found = {finding.id for finding in errors(verdict.findings)}
    if "gpu-missing" not in found or found & {"torch-import", "composer-version"}:
        return ""
    advice = "To train a small model here, on the CPU:\n  composer-ext train quickstart"
    if found <= {finding.id for finding in judge_backend(verdict.facts, verdict.job)}:
        rehearse = shlex.join(
            ["composer-ext", "check", *arguments, f"{FP8_KEY}.fp8.fallback={verdict.job.cpu_backend}", "--rehearse"]
        )
        advice += f"\nTo try this YAML in miniature:\n  {rehearse}"
    return advice
