"""`fp8_ckpt`: Composer's events, and the order of the steps."""

from typing import TYPE_CHECKING, Any, Self

import torch
from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from composer.utils import dist
from torch import nn

from composer_ext.algorithm.composer_settings import (
    mark_fsdp_units,
    refuse_inexact_nesting,
    take_fsdp_settings,
    take_precision_config,
    warn_if_compiled_whole,
)
from composer_ext.algorithm.toggle import Toggle
from composer_ext.console import notice, table
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.inherit import inherit
from composer_ext.core.options import Options
from composer_ext.core.transform import Applied, compare_fused_blocks, transform
from composer_ext.core.validation import validate
from composer_ext.environment.gate import admit, compiled_if_possible
from composer_ext.errors import ComposerExtError, warn
from composer_ext.parallel.gradients import Gradients
from composer_ext.parallel.run_context import RunContext
from composer_ext.parallel.units import named_units

if TYPE_CHECKING:
    from composer_ext.algorithm.budget import Budget

FORMAT_VERSION = 1
# Recomputes are compared with their forwards in the first steps, also after a resume, and at this interval.
_FIRST_GUARDED, _GUARD_INTERVAL = 2, 500
_EVENTS = (
    Event.INIT,
    Event.BEFORE_LOAD,
    Event.AFTER_LOAD,
    Event.FIT_START,
    Event.BATCH_START,
    Event.BEFORE_TRAIN_BATCH,
    Event.AFTER_BACKWARD,
    Event.AFTER_TRAIN_BATCH,
    Event.BATCH_END,
    Event.FIT_END,
)


class FP8Checkpointing(Algorithm):
    """Train a model's repeated blocks in FP8, with activation checkpointing that changes no bit of the result.

    Where torch.compile traces the checkpoint, docs/checkpointing.md gives the bound.

    The keyword arguments are the keys of `fp8_ckpt` in docs/options.md, with plain dicts for the sections:
    `fp8`, `checkpoint`, `compile`, `blocks`, `fsdp_units`, `fsdp_reshard`, `budget` and `check`.
    """

    applied: Applied
    toggle: Toggle

    def __init__(self, **options: Any) -> None:
        self.options = self._given = validate(Options, options, "algorithms.fp8_ckpt")
        self._context: RunContext | None = None
        self.budget: Budget | None = None
        self._steps_checked = 0
        self._restored = False

    @classmethod
    def within(cls, context: RunContext, options: Options) -> Self:
        """For the train script. With a context, `budget` plans at INIT, before the model is sharded."""
        algorithm = cls(**options.given())
        algorithm._context = context
        return algorithm

    def __repr__(self) -> str:
        return f"FP8Checkpointing({', '.join(f'{key}={value!r}' for key, value in self._given.given().items())})"

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS or (event == Event.BEFORE_FORWARD and self.budget is not None)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        match event:
            case Event.INIT:
                self._prepare(state)
            case Event.BEFORE_LOAD:
                self.toggle.begin()
            case Event.AFTER_LOAD if state.timestamp.batch > 0 and not self._restored:
                self._report_changes({"backend": "none"})
            case Event.FIT_START:
                Gradients.of(state)
                self._prove(state, logger)
            case Event.BATCH_START:
                self.toggle.follow_schedule()
            case Event.BEFORE_TRAIN_BATCH:  # This also precedes a retry.
                self.applied.start_step()
                self.applied.guard.arm(self._is_guarded(int(state.timestamp.batch)))
            case Event.AFTER_TRAIN_BATCH if self.applied.guard.armed:  # The update comes next.
                self._stop_if_a_recompute_differed(state)
            case Event.BATCH_END:
                self.applied.start_step()  # A callback's own forward must see the new weights too.
                self.toggle.finish_batch()
            case Event.FIT_END:
                self.toggle.warn_if_unused()
            case Event.AFTER_BACKWARD:
                Gradients.of(state).after_backward(state, logger)  # Before the backend's own collectives.
                self.applied.backend.finish_microbatch()
        if self.budget and self.budget.follow(event, logger):
            self.options = self.budget.options
            self.applied.reroute(self.options)

    def _is_guarded(self, batch: int) -> bool:
        return self._steps_checked < _FIRST_GUARDED or batch % _GUARD_INTERVAL == 0

    def _stop_if_a_recompute_differed(self, state: State) -> None:
        guard = self.applied.guard
        mismatches = guard.mismatches(state.device.tensor_to_device(torch.empty(0)).device)
        guard.arm(False)
        self._steps_checked += 1
        if self.applied.regions:
            dist.all_reduce(mismatches, "MAX")
            guard.require_none(mismatches)

    def _prepare(self, state: State) -> None:
        """Check, plan, convert, fuse, checkpoint, compile. The Trainer shards next, and `_prove` verifies."""
        precision_config = take_precision_config(state)
        around = {"fsdp_config": take_fsdp_settings(state), "precision_config": precision_config}
        options = inherit(self._given.given(), around)
        device = state.device.tensor_to_device(torch.empty(0)).device
        options = admit(options, "cuda" if device.type == "cuda" else "cpu", state.model)
        # In a Trainer of the user's own, batches may change shape, and each shape would compile anew.
        if self._context and device.type == "cuda":
            options = compiled_if_possible(options, state.model)
        if precision_config and options.fp8.recipe != "delayed":
            warn(
                "`precision_config` has no effect: it belongs to TE's delayed recipe, which this run does not use.",
                id="precision-config-unused",
            )
        backend = load_backend(options, precision_config)
        compare_fused_blocks(state.model, options, backend, device)
        if options.budget is not None:
            from composer_ext.algorithm.budget import Budget  # The planner leans on private names of torch.

            self.budget = Budget(options, state, self._context)
            options = self.budget.options
        self.options = options
        self.applied = transform(state.model, options, backend=backend)
        self.toggle = Toggle(self.applied, state)
        self._restored = False
        units = self.fsdp_units(state.model)
        if state.fsdp_config is not None:
            mark_fsdp_units(state.model, units, self.applied.blocks)
            if options.fsdp_reshard is not None:
                warn(
                    "`fsdp_reshard` has no effect under Composer's own FSDP, which has one setting for all units.",
                    id="fsdp-reshard-unused",
                )

    def fsdp_units(self, model: nn.Module) -> dict[str, nn.Module] | None:
        return None if self.options.fsdp_units is None else named_units(model, self.applied.blocks, self.options)

    def _prove(self, state: State, logger: Logger) -> None:
        self.applied.verify()
        refuse_inexact_nesting(state, self.applied)
        self.toggle.follow_schedule()
        self.toggle.warn_if_off()
        warn_if_compiled_whole(state, self.applied)
        rows = self.applied.rows() | {"Precision": self.toggle.describe()}
        if self.budget:
            rows["Budget"] = self.budget.describe()
        if describe := getattr(self.applied.model, "describe", None):
            rows |= {name.capitalize(): text for name, text in describe().items()}
        if not state.fsdp_enabled and (self._given.fsdp_units or self._given.fsdp_reshard):
            warn("`fsdp_units` and `fsdp_reshard` have no effect: this run is not sharded.", id="fsdp-units-unused")
        gathers = any(getattr(layer, "gathered_in_fp8", False) for layer in self.applied.layers.values())
        if self.options.fp8.all_gather and not gathers:
            warn(
                "`fp8.all_gather` has no effect: it needs FP8 layers that `composer-ext train` shards by fsdp_config.",
                id="all-gather-unused",
            )
        fp8, backend = self.options.fp8, self.applied.backend
        if fp8.cache_weights and fp8.abilities.caches_weights and not backend.caches_weights(self.applied.layers):
            warn(
                f"`fp8.cache_weights` has no effect: under FSDP2, {backend.library} quantizes at every use.",
                id="cache-weights-unused",
            )
        if fp8.fuse is True and not fp8.abilities.fuses:
            warn(f"`fp8.fuse` has no effect: the {fp8.backend} backend has no fused layers.", id="fuse-unused")
        notice(table("fp8_ckpt", ["", ""], rows.items()))
        logger.log_hyperparameters({f"fp8_ckpt/{name}": value for name, value in rows.items()})

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "numerics": self._numerics(),
            "library": self.applied.backend.library,
            "toggle": self.toggle.state_dict(),
            "plan": self.budget.stored_plan() if self.budget else "",
            "scales": self.applied.backend.scales(self.applied.layers),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise ComposerExtError(
                "This checkpoint was written by a later composer-ext.",
                f"Its fp8_ckpt state has format {state['format_version']}; this release reads up to {FORMAT_VERSION}.",
                "Upgrade composer-ext, or start from the weights alone with `load_weights_only: true`.",
                id="newer-format",
            )
        self._restored = True
        if self.budget:
            self.budget.restore(state["plan"])
        self.applied.fusions.check()
        saved, now = state["numerics"], self._numerics()
        self._report_changes(saved)
        if all(saved.get(key) == now.get(key) for key in ("backend", "recipe")):
            self.toggle.load_state_dict(state["toggle"])
            self.applied.backend.load_scales(self.applied.layers, state["scales"])

    def _numerics(self) -> dict[str, Any]:
        """The settings that change the result. Checkpointing is not among them."""
        fp8 = self.options.fp8
        if not fp8.abilities.is_fp8:
            return {"backend": "none"}
        keys = {"backend", "recipe", "start", "stop", "cache_weights", "all_gather"}
        return fp8.model_dump(include=keys) | {
            "layers": sorted(self.applied.conversion.names_in_fp8()),
            "fused": len(self.applied.fusions.layers()),
        }

    def _report_changes(self, saved: dict[str, Any]) -> None:
        now = self._numerics()
        if "layers" in saved:
            saved = {"fused": 0, **saved}  # The first release fused nothing, and did not say so.
        changed = [key for key in now if key in saved and saved[key] != now[key]]
        changes = [
            f"fp8.{key} was {saved[key]} and is now {now[key]}" for key in changed if key not in ("layers", "fused")
        ]
        if "layers" in changed:
            changes.append(f"other layers are in FP8 ({len(saved['layers'])} before, {len(now['layers'])} now)")
        if "fused" in changed:
            changes.append(f"under fp8.fuse, {saved['fused']} layers ran fused and {now['fused']} do now")
        if changes:
            warn(
                f"This run resumes with other numerics than its checkpoint had: {'; '.join(changes)}.",
                id="numerics-changed",
            )
