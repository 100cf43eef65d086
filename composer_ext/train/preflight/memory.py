"""Whether a run fits its GPUs, and settings with which it would."""

import shlex
import warnings
from dataclasses import replace
from typing import NamedTuple

from composer_ext.core.sizes import format_size
from composer_ext.environment.findings import Finding, Severity
from composer_ext.environment.run_spec import FP8_KEY
from composer_ext.errors import ComposerExtError
from composer_ext.planner import bounds, machine
from composer_ext.planner.advice import OverBudgetError, Way, ways_out
from composer_ext.planner.estimate import Estimate
from composer_ext.planner.planner import Planner
from composer_ext.train.config.load import parse_config, parse_override
from composer_ext.train.config.overrides import with_value
from composer_ext.train.config.run import RunConfig
from composer_ext.train.models.language_model import LanguageModel
from composer_ext.train.plan_request import PlannedRun, PlanRequest

_MOST_CHANGES = 6
# An estimate from single blocks settles it at this share of the memory. Above, the planner searches and confirms.
_CLEARLY_WITHIN = 0.97


class _Fit(NamedTuple):
    severity: Severity
    message: str
    ways: tuple[Way, ...] = ()


def memory_finding(config: RunConfig, request: PlanRequest, model: LanguageModel) -> Finding:
    """`model` is the config's, on the meta device."""
    with warnings.catch_warnings(action="ignore"):  # The rules and the run give them.
        try:
            fit = _fit(config, request, model)
        except ComposerExtError as error:
            return Finding("not-checked", "info", f"Memory was not checked. {error.problem} {error.cause}")
        fix = "" if fit.severity == "info" else _fix(config, request, model, fit)
    return Finding("gpu-memory", fit.severity, fit.message, fix)


def _fit(config: RunConfig, request: PlanRequest, model: LanguageModel) -> _Fit:
    run, degree = PlannedRun(config, request, model), config.context_parallel_degree
    assert run.gpu is not None
    # Composer halves an `auto` microbatch until it fits.
    size = 1 if config.device_train_microbatch_size == "auto" else run.context(degree).microbatch_size
    job, options, free = run.workload(degree, size), run.options, machine.available_on(run.gpu)
    if job.sharding and options.budget is None:
        job = replace(job, sharding=replace(job.sharding, may_reduce_early=False))
    hardware, room = job.hardware, min(run.budget, free)
    where = f"{format_size(free)} that are free on each of {job.world_size} × {run.gpu.title}"

    def too_large(severity: Severity, needs: str, estimate: Estimate) -> _Fit:
        sizes = sorted(estimate.by_kind.items(), key=lambda item: -item[1])[:3]
        largest = ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes if size)
        limit = f"its budget of {format_size(run.budget)}" if run.budget < free else f"the {where}"
        message = f"The run needs {needs}, more than {limit}. The largest parts: {largest}."
        return _Fit(severity, message, (*ways_out(job, options, room, estimate),))

    if (least := bounds.at_least(job)).peak > room:
        return too_large("error", f"at least {format_size(least.peak)}", least)
    if run.budget <= free and (most := bounds.at_most(job, options)) and hardware.with_reserve(most) <= room:
        planned = "A plan fits: by a quick bound the leanest" if options.budget else "The run fits: by a quick bound it"
        return _Fit("info", f"{planned} needs under {format_size(hardware.with_reserve(most))} of the {where}.")
    planner = Planner(job, options)
    if options.budget and run.budget <= free and not options.checkpoint.model_fields_set - {"reentrant"}:
        lean = hardware.with_reserve(planner.with_few_activations().peak)
        if lean <= _CLEARLY_WITHIN * room:
            return _Fit("info", f"A plan fits: with all recomputed it needs {format_size(lean)} of the {where}.")
    try:
        estimate = planner.plan(run.budget).estimate if options.budget else planner.estimate(options)
    except OverBudgetError as error:
        needs = format_size(hardware.with_reserve(error.smallest.peak))
        return too_large("error", f"{needs} under its leanest plan", error.smallest)
    needs = f"{format_size(estimate.peak)}, or {format_size(hardware.with_reserve(estimate.peak))} with the reserve"
    if hardware.with_reserve(estimate.peak) > free:
        return too_large("error" if estimate.peak > free else "warning", needs, estimate)
    message = f"The run fits: the planner predicts {needs}, of the {where}."
    if estimate.host_bytes:
        message += f" Each rank offloads {format_size(estimate.host_bytes)} to the host."
    if estimate.host_bytes > hardware.host_bytes:
        return _Fit("warning", f"{message} That may be more than the host can pin.")
    return _Fit("info", message)


def _fix(config: RunConfig, request: PlanRequest, model: LanguageModel, fit: _Fit) -> str:
    """Apply the cheapest change that helps, again and again, so that what is printed is known to fit."""
    overrides: list[str] = []
    tried, ranks = fit, request.world_size
    for _ in range(_MOST_CHANGES):
        ways = [*_planning(config), *tried.ways]
        if (way := next((way for way in ways if way.overrides or way.world_size), None)) is None:
            break
        overrides += way.overrides
        request = replace(request, world_size=way.world_size or request.world_size)
        try:
            config = _changed(config, way.overrides)
            tried = _fit(config, request, model)
        except ComposerExtError:
            break
        if tried.severity == "info":
            steps = [] if request.world_size == ranks else [f"on {request.world_size} GPUs"]
            steps += [f"with `{shlex.join(_last_of_each(overrides))}`"] if overrides else []
            return f"It fits {', '.join(steps)}."
    helpful = "; ".join(way.text for way in sorted(fit.ways, key=lambda way: -way.saving))
    return f"These would help, the first most: {helpful}." if helpful else f"Offload less, or set `{FP8_KEY}.budget`."


def _planning(config: RunConfig) -> list[Way]:
    """The change that hands the device's whole memory to the planner, unless it has that already."""
    if config.fp8_ckpt and config.fp8_ckpt.budget == "auto":
        return []
    overrides = [f"{FP8_KEY}.budget=auto", *([] if config.fp8_ckpt else [f"{FP8_KEY}.fp8.backend=none"])]
    if config.device_train_microbatch_size == "auto":
        overrides.append("device_train_microbatch_size=1")
    return [Way(0, "", (*overrides,))]


def _changed(config: RunConfig, overrides: tuple[str, ...]) -> RunConfig:
    settings = config.model_dump(exclude_unset=True)
    for override in overrides:
        settings = with_value(settings, *parse_override(override))
    return parse_config(settings)


def _last_of_each(overrides: list[str]) -> list[str]:
    return [*{override.partition("=")[0]: override for override in overrides}.values()]
