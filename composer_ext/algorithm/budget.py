"""`budget` in a Trainer: plan on one rank, share the plan, keep it across a resume, and compare it with the run."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from composer.core import Event, State
from composer.loggers import Logger
from composer.utils import FSDPConfig, dist

from composer_ext.compat.tracing import tree_flatten
from composer_ext.console import notice
from composer_ext.core.options import Options
from composer_ext.core.sizes import format_size, parse_size
from composer_ext.errors import ComposerExtError, warn
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.outcomes import from_rank
from composer_ext.parallel.run_context import RunContext
from composer_ext.planner import machine
from composer_ext.planner.fakes import storageless_copy
from composer_ext.planner.planner import Planner
from composer_ext.planner.report import as_yaml
from composer_ext.planner.workload import FSDPSetup, Workload, running_precision, workload_for

# Version 2 added `reduces_early` and `host_bytes`, and a selector as the value of `offload`.
FORMAT_VERSION = 2
# The second step is the first to have the optimizer's state from its start.
_STEPS_BEFORE_REPORT = 2
_SHARDING_KEYS = ("fsdp_units", "fsdp_reshard")
_STORED_SHARDING_FIELDS = (
    *("shards", "reshards", "gather_dtype", "reduce_dtype", "holds_gradients", "adjustable", "fsdp2"),
)
_COMPOSER_FSDP1_KEYS = ("sharding_strategy", "data_parallel_shard_degree", "data_parallel_replicate_degree")


class Budget:
    """With the train script's `context` the plan is made at once, sharding included.

    Without it nothing says how large a microbatch is until the first one comes. By then Composer has sharded the
    model, so only the checkpointing is planned.
    """

    def __init__(self, options: Options, state: State, context: RunContext | None) -> None:
        if state.auto_microbatching:
            raise ComposerExtError(
                "`budget` can't go with `device_train_microbatch_size: auto`.",
                "A plan holds for one microbatch size, and `auto` changes the size as it runs.",
                "Give a number, which `composer-ext plan YAML --microbatch fastest` finds, or set `budget: null`.",
                id="budget-with-auto-microbatch",
            )
        self._given, self._state = options, state
        self._cuda = state.device.name == "gpu"
        ranks_per_node = dist.get_local_world_size()
        auto = options.budget == "auto"
        own = machine.available_memory(self._cuda, ranks_per_node) if auto else parse_size(options.budget)
        device, host = zip(*dist.all_gather_object((own, machine.host_memory(ranks_per_node))), strict=True)
        self.bytes: int = min(device)
        ranks = context.ranks if context else RankLayout(dist.get_world_size())
        self._hardware = machine.hardware_here(self._cuda, ranks, min(host))
        self._model, self._optimizers = storageless_copy(state.model, state.optimizers, torch.device("meta"))
        self._plan: dict[str, Any] | None = None
        self._stored: dict[str, Any] | None = None
        self._made_for: dict[str, Any] = {}
        self._may_reduce_early = False
        self._steps, self._elements = 0, math.inf
        if context is not None:
            self._make_plan(workload_for(context, options, self._model, self._optimizers, self._hardware))
        self._in_force: dict[str, Any] | None = self._plan
        held = sum(parameter.nbytes for parameter in state.model.parameters() if parameter.device.type == "cpu")
        self._other_resident = machine.resident_bytes() - held

    @property
    def options(self) -> Options:
        return self._given.with_defaults(self._plan["settings"]) if self._plan else self._given

    @property
    def reduces_early(self) -> bool:
        """Whether the plan stands in for `fsdp_config.reduce_every_microbatch: true`. A resume may change this."""
        return bool(self._plan and self._plan.get("reduces_early"))

    def describe(self) -> str:
        if self._plan is None:
            return f"{format_size(self.bytes)}; the checkpointing is planned anew when the first microbatch comes"
        peak, reserve = format_size(self._plan["peak_bytes"]), self._hardware.reserve
        counted = "" if self._cuda else " of tensors (Python and its libraries come on top)"
        return f"{format_size(self.bytes)}{counted}; predicted peak {peak}, and {reserve:.0%} in reserve"

    def follow(self, event: Event, logger: Logger) -> bool:
        """Returns whether `options` have changed since INIT or the last call."""
        if event == Event.BEFORE_FORWARD:
            self._before_forward()
        elif event == Event.BATCH_END:
            self._after_step(logger)
        changed, self._in_force = self._plan is not self._in_force, self._plan
        return changed

    def _before_forward(self) -> None:
        """Plan if that had to wait for a microbatch, and say so if a later one is larger."""
        if self._plan is None:
            job = self._job_of_microbatch()
            self._elements = _elements(job.batch)
            self._make_plan(job)
        elif _elements(self._state.batch) > self._elements:
            self._elements = math.inf
            warn(
                "A microbatch is larger than the first, for which `budget` was planned, and may not fit. "
                "Pad batches to one length, or paste what `composer-ext plan` gives for the longest.",
                id="microbatch-grew",
            )

    def _after_step(self, logger: Logger) -> None:
        self._steps += 1
        end = self._state.max_duration
        last = end is not None and self._state.timestamp >= end
        if self._plan is None or not (self._steps == _STEPS_BEFORE_REPORT or (last and self._steps == 1)):
            return
        predicted = self._plan["peak_bytes"]
        if self._cuda:
            measured, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            detail = f"the allocator reserved {format_size(reserved)}"
            if reserved > self.bytes:
                warn(
                    f"The run has exceeded its budget: {detail}. Try `expandable_segments: true`, or a lower budget.",
                    id="budget-exceeded",
                )
        else:
            measured = machine.peak_resident_bytes() - self._other_resident
            detail = f"peak RSS, less the {format_size(self._other_resident)} that Python and its libraries held"
        notice(f"Peak memory: measured {format_size(measured)} ({detail}), predicted {format_size(predicted)}.")
        logger.log_metrics({"fp8_ckpt/measured_peak_bytes": measured, "fp8_ckpt/predicted_peak_bytes": predicted})

    def stored_plan(self) -> str:
        """One string, since a sharded checkpoint loads only into the very keys that it was saved from."""
        return json.dumps(self._plan or self._stored)

    def restore(self, text: str) -> None:
        stored = json.loads(text or "null")
        if stored and stored["format_version"] > FORMAT_VERSION:
            raise ComposerExtError(
                "This checkpoint's memory plan was written by a later composer-ext.",
                f"It has format {stored['format_version']}; this release reads up to {FORMAT_VERSION}.",
                "Upgrade composer-ext, or resume without `budget`.",
                id="newer-format",
            )
        self._stored = stored
        if stored is None or self._plan is None or stored == self._plan or not self._resumable():
            return
        if any(stored["settings"].get(key) != self._plan["settings"].get(key) for key in _SHARDING_KEYS):
            warn(
                "The checkpoint's plan has other FSDP units than this run's, and the model is sharded before it is "
                f"loaded. The new plan stands. For the old, put this under fp8_ckpt:\n{as_yaml(stored['settings'])}",
                id="stored-plan-units",
            )
        else:
            self._adopt(stored, "The checkpoint's plan is kept")

    def _resumable(self) -> bool:
        if self._stored is None:
            return False
        made_for = self._stored["made_for"]
        stored = {"the context-parallel degree": 1} | made_for | {"fp8_ckpt": _with_new_keys(made_for["fp8_ckpt"])}
        changed = [key for key, value in self._made_for.items() if stored.get(key) != value]
        # A setting that is given now, at its default value, looks unchanged above.
        given = self._stored["settings"].get("checkpoint", {}).keys() & self._given.checkpoint.model_fields_set
        changed += [f"checkpoint.{key}" for key in sorted(given)]
        if self._stored.get("reduces_early") and not self._may_reduce_early:
            changed.append("reduce_every_microbatch")
        if not changed and self._hardware.with_reserve(self._stored["peak_bytes"]) > self.bytes:
            changed = ["free memory"]
        if self._stored.get("host_bytes", 0) > self._hardware.host_bytes:
            changed.append("the host's memory")
        if changed:
            notice(f"The checkpoint's plan is replaced, because this has changed: {', '.join(changed)}.")
        return not changed

    def _make_plan(self, job: Workload) -> None:
        # Where ranks have microbatches of different sizes, the largest decides.
        sizes = dist.all_gather_object(_elements(job.batch))
        self._made_for = {
            "fp8_ckpt": _as_text(self._given.model_dump(exclude={"check"})),
            "the microbatch": [max(sizes), job.microbatches],
            "the ranks": [job.hardware.title, job.world_size, _as_stored(job.sharding), job.autocast],
            "the optimizer": [type(optimizer).__name__ for optimizer in job.optimizers],
            "the context-parallel degree": job.context_degree,
        }
        self._may_reduce_early = job.sharding is not None and job.sharding.may_reduce_early
        if self._stored and self._resumable():
            self._adopt(self._stored, "The checkpoint's plan is kept")
            return

        def plan() -> dict[str, Any]:
            found = Planner(job, self._given).plan(self.bytes)
            results = {"settings": found.settings, "peak_bytes": found.estimate.peak}
            chose_offload = "offload" in found.settings.get("checkpoint", {})
            results |= {
                "reduces_early": found.reduces_early,
                "host_bytes": found.estimate.host_bytes if chose_offload else 0,
            }
            return {"format_version": FORMAT_VERSION, "made_for": self._made_for, **results}

        self._adopt(from_rank(sizes.index(max(sizes)), plan), f"The plan for {format_size(self.bytes)}")

    def _adopt(self, plan: dict[str, Any], title: str) -> None:
        self._plan = plan
        settings = as_yaml(plan["settings"]).rstrip() if plan["settings"] else "the given settings leave nothing to add"
        if self.reduces_early:
            settings += "\nGradients are reduced after every microbatch, so that no rank holds them whole."
        notice(f"{title}, with a predicted peak of {format_size(plan['peak_bytes'])}:\n{settings}")

    def _job_of_microbatch(self) -> Workload:
        state, world_size = self._state, dist.get_world_size()
        batch_size, size = getattr(state.dataloader, "batch_size", None), state.device_train_microbatch_size
        # When in doubt there are several, which is the case that needs more memory.
        microbatches = math.ceil(batch_size / size) if batch_size and size else 2
        precision = running_precision(state.precision.value, self._given, self._hardware)
        sharding = None
        if state.fsdp_config is not None and state.fsdp_enabled:
            sharding = _composers_sharding(state.fsdp_config, precision, microbatches)
        autocast = precision not in (None, "fp32")
        return Workload(
            self._model, self._optimizers, state.batch, microbatches, self._hardware, world_size, sharding, autocast
        )


def _composers_sharding(config: Any, precision: str | None, microbatches: int) -> FSDPSetup:
    fsdp1 = isinstance(config, FSDPConfig)
    if fsdp1:
        keys = {key: getattr(config, key) for key in _COMPOSER_FSDP1_KEYS}
    else:
        keys = {"sharding_strategy": "FULL_SHARD" if config.reshard_after_forward else "SHARD_GRAD_OP"}
    settings = FSDPSettings(**keys, mixed_precision=config.mixed_precision, reduce_every_microbatch=True)
    degrees = settings.degrees(dist.get_world_size(), dist.get_local_world_size())
    sharding = FSDPSetup.of(settings, RankLayout(*degrees), precision, microbatches)
    return replace(sharding, adjustable=False, fsdp2=not fsdp1)


def _as_stored(sharding: FSDPSetup | None) -> str:
    """Stored plans have this text, whatever fields FSDPSetup gains."""
    if sharding is None:
        return "None"
    fields = ", ".join(f"{field}={getattr(sharding, field)}" for field in _STORED_SHARDING_FIELDS)
    return f"Sharding(copies={sharding.replicas}, {fields})"


def _as_text(options: Mapping[str, Any]) -> str:
    return json.dumps(options, sort_keys=True, default=repr)


def _with_new_keys(stored_options: str) -> str:
    """An option that did not exist when a plan was stored counts as having had its default."""

    def filled(stored: Any, default: Any) -> Any:
        if not (isinstance(stored, dict) and isinstance(default, dict)):
            return stored
        return default | {key: filled(value, default.get(key)) for key, value in stored.items()}

    return _as_text(filled(json.loads(stored_options), Options().model_dump(exclude={"check"})))


def _elements(batch: Any) -> int:
    return sum(leaf.numel() for leaf in tree_flatten(batch)[0] if isinstance(leaf, torch.Tensor))
