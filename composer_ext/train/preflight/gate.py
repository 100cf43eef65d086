"""The check that the train command makes before it trains. Most of it comes before Composer's import."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from composer_ext.environment.collect import collect
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.findings import as_error, errors, known_ids, with_yaml
from composer_ext.environment.gate import PROBLEM, announce, waivers
from composer_ext.environment.imports import hide, with_imports
from composer_ext.environment.rules import judge, judge_backend
from composer_ext.environment.run_spec import FP8_KEY, RunSpec
from composer_ext.environment.verdict import Verdict
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.examine import examine_config, is_buildable
from composer_ext.train.preflight.startup import start_here


def yaml_waivers(config: RunConfig) -> frozenset[str]:
    """fp8_ckpt's waivers or, in a run without it, the callback's."""
    if config.fp8_ckpt:
        return waivers(config.fp8_ckpt)
    return known_ids(config.callbacks.get("environment_check", {}).get("waive", ()))


def preflight(config: RunConfig, path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Stop a run that can't work, and hide a broken Transformer Engine from one that does not need it."""
    options = config.fp8_ckpt
    if options and options.check is False:
        if options.fp8.abilities.package != TE or options.fp8.fallback:
            _hide_if_broken(with_imports(collect(), [TE]))
        return
    waive, arguments = yaml_waivers(config), [str(path), *overrides]
    verdict = examine_config(config, collect(), waive)
    _stop_on_errors(verdict, arguments)
    uses_te = verdict.job.needs(TE)
    if not uses_te:
        _hide_if_broken(verdict.facts)
    # In this process, which imports it all next: a child would double the wait.
    verdict = examine_config(config, verdict.facts, waive, start_here(config if is_buildable(config) else None))
    _stop_on_errors(verdict, arguments)
    # fp8_ckpt says the rest itself, once the ranks can agree on it.
    seen_later = verdict.facts if uses_te else replace(verdict.facts, imports={})
    later = judge(seen_later, RunSpec(verdict.job.options, layers=verdict.job.layers)) if options else []
    announce(found for found in verdict.findings if found not in later and found.id not in ("fallback", "config"))


def _stop_on_errors(verdict: Verdict, arguments: list[str]) -> None:
    if stopping := errors(verdict.findings):
        raise as_error(PROBLEM, with_yaml(stopping, arguments), _way_out(verdict, arguments))


def _hide_if_broken(facts: Facts) -> None:
    if facts.failure(TE):
        hide(TE)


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
