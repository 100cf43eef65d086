"""All that `composer-ext check` does: the rules, and then the trials that were asked for."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from composer_ext.cli.trials.isolated import run_trial
from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.options import Options
from composer_ext.core.validation import validate
from composer_ext.environment.collect import collect
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.findings import Finding, errors, from_error, known_ids, presented, with_yaml
from composer_ext.environment.gate import waivers
from composer_ext.environment.gpus import find_gpu
from composer_ext.environment.rules import judge_backend
from composer_ext.environment.run_spec import FP8_KEY, RunSpec
from composer_ext.environment.verdict import Verdict, examine
from composer_ext.errors import ComposerExtError, UsageError
from composer_ext.train.config.load import load_config, parse_override
from composer_ext.train.config.overrides import with_value
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.examine import examine_config, is_buildable, with_startup
from composer_ext.train.preflight.gate import yaml_waivers
from composer_ext.train.preflight.startup import Machines, Startup, start_here, start_in_child


@dataclass(frozen=True)
class CheckRequest:
    arguments: Sequence[str]
    """The YAML, if there is one, and the overrides."""
    gpu: str | None = None
    world_size: int | None = None
    waive: Sequence[str] = ()
    probe: bool = False
    rehearse: bool = False

    @property
    def has_yaml(self) -> bool:
        return bool(self.arguments) and ("=" not in self.arguments[0] or os.path.exists(self.arguments[0]))  # noqa: PTH110


def run_checks(request: CheckRequest) -> tuple[Facts | None, list[Finding]]:
    try:
        gpu = None if request.gpu is None else find_gpu(request.gpu)
        waive = known_ids(request.waive)
    except ComposerExtError as error:
        raise UsageError(error.problem, error.cause, error.fix, id=error.id) from None
    _require_sense(request)
    facts = collect(gpu=gpu, world_size=request.world_size)
    try:
        if not request.has_yaml:
            job = RunSpec(_options_alone(request.arguments), flash=FLASH in facts.packages)
            waive |= waivers(job.options)
            facts, startup = _side_by_side(None, None, lambda: examine(facts, job, waive, also=[TE]))
            verdict = examine(with_startup(facts, startup), job, waive, also=[TE])
            return verdict.facts, verdict.findings
        config = load_config(request.arguments[0], request.arguments[1:])
        waive |= yaml_waivers(config)
        built = config if is_buildable(config) else None
        machines = Machines(request.gpu, request.world_size or (facts.world_size if facts.world_size > 1 else None))
        facts, startup = _side_by_side(built, machines, lambda: examine_config(config, facts, waive))
        if not request.world_size and facts.world_size == 1 and (count := len(facts.devices or ())) > 1:
            # Composer's launcher starts a rank for each GPU.
            facts = replace(facts, world_size=count, local_ranks=count)
        verdict = examine_config(config, facts, waive, startup)
    except UsageError:
        raise
    except ComposerExtError as error:
        return None, presented([from_error("config", error)], ())

    findings, broken_te = list(verdict.findings), bool(verdict.facts.failure(TE))
    if request.probe:
        if _backend_runs(verdict, waive):
            findings += run_trial("probe", config, verdict.job.options, hide_te=broken_te and not verdict.job.needs(TE))
        else:
            message = f"The probe did not run, as the {verdict.job.backend} backend can't run here."
            findings.append(Finding("probe-run", "error", message, "Mend the other errors first."))
    if request.rehearse:
        options = _options_for_here(verdict, waive)
        findings += run_trial("rehearse", config, options, hide_te=broken_te and options.fp8.abilities.package != TE)
    return verdict.facts, presented(with_yaml(findings, request.arguments), waive)


def _side_by_side(
    config: RunConfig | None, machines: Machines | None, examine_libraries: Callable[[], Verdict]
) -> tuple[Facts, Startup]:
    """Composer's import is the slowest, so the other libraries are tried meanwhile."""
    if sys.modules.get("composer"):
        return examine_libraries().facts, start_here(config, machines)
    with ThreadPoolExecutor(1) as pool:
        startup = pool.submit(start_in_child, config, machines)
        return examine_libraries().facts, startup.result()


def _require_sense(request: CheckRequest) -> None:
    if (request.probe or request.rehearse) and not request.has_yaml:
        raise UsageError(
            "--probe and --rehearse need a YAML.",
            "They run its model.",
            "composer-ext check quickstart --probe",
            id="yaml-needed",
        )
    if request.probe and request.gpu:
        raise UsageError(
            "--probe and --gpu can't go together.",
            "The probe runs on this machine's GPU, and says nothing of another.",
            "Run --probe on a GPU node, without --gpu.",
            id="probe-with-gpu",
        )


def _options_alone(overrides: Sequence[str]) -> Options:
    settings: dict[str, Any] = {}
    for override in overrides:
        keys, value = parse_override(override)
        if keys[:2] != tuple(FP8_KEY.split(".")) or len(keys) < 3:
            raise UsageError(
                f"`{override.partition('=')[0]}` needs a YAML.",
                f"Without one, only keys under {FP8_KEY} are judged.",
                "Name the YAML before the overrides.",
                id="yaml-needed",
            )
        settings = with_value(settings, keys[2:], value)
    return validate(Options, settings, FP8_KEY)


def _backend_runs(verdict: Verdict, waive: frozenset[str]) -> bool:
    return not errors(presented(judge_backend(verdict.facts, verdict.job), waive))


def _options_for_here(verdict: Verdict, waive: frozenset[str]) -> Options:
    """The real backend if this machine has it, and otherwise the nearest that runs anywhere."""
    job = verdict.job
    if not job.needs_fp8_gpu or (not verdict.facts.assumed and _backend_runs(verdict, waive)):
        return job.options
    recipe = job.recipe if job.recipe in BACKENDS["emulated"].recipes else "tensorwise"
    fp8 = {"backend": "emulated", "fallback": None, "recipe": recipe, "cache_weights": False, "fuse": "auto"}
    return job.options.updated({"fp8": fp8, "checkpoint": {"activation_memory_budget": None}})
