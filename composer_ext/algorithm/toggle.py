"""When FP8 is on, and the precision that Composer is told."""

from types import MethodType
from typing import Any

import torch
from composer.core import Precision, State, Time, TimeUnit

from composer_ext.compat.composer import device_type_of
from composer_ext.console import notice
from composer_ext.core import transform
from composer_ext.core.precision import outer_precision
from composer_ext.core.recompute.route import unbound
from composer_ext.errors import ComposerExtError, warn


class Toggle:
    """Follows `fp8.start` and `fp8.stop`.

    It acts only at those two moments, so that what a callback does to `state.precision` in between stands.
    """

    def __init__(self, applied: transform.Applied, state: State) -> None:
        self._applied, self._state, self._options = applied, state, applied.options.fp8
        self._device_type = device_type_of(state.device)
        self._follows_amp_fp8, self._uses_fp8 = self._options.abilities.follows_amp_fp8, self._options.abilities.is_fp8
        self._scheduled = self._uses_fp8
        # Set for good by `abandon`.
        self._abandoned = False
        self._batches_on = 0
        # Each Trainer gives the model its own logger.
        self._logger = applied.model.logger
        state.precision = outer_precision(state.precision.value, fp8=self._uses_fp8 and self._device_type == "cuda")
        for method in ("forward", "loss", "eval_forward"):
            self._wrap(method)

    def begin(self) -> None:
        """After Composer's FSDP has wrapped the model, whose dtypes should follow what is not FP8."""
        self._set(self._scheduled)

    @property
    def on(self) -> bool:
        return self._state.precision == Precision.AMP_FP8 if self._follows_amp_fp8 else self._applied.switch.on

    def follow_schedule(self) -> None:
        start, stop = self._options.start, self._options.stop
        due = self._uses_fp8 and not self._abandoned and self._reached(start) and not (stop and self._reached(stop))
        if due != self._scheduled:
            self._scheduled = due
            self._set(due)
            if batch := int(self._state.timestamp.batch):
                notice(f"FP8 is {'on' if due else 'off'} from batch {batch}.")
        if self._state.precision == Precision.AMP_FP8 and not self._follows_amp_fp8:
            raise ComposerExtError(
                "`state.precision` was set to amp_fp8, which would change nothing.",
                f"That switches Transformer Engine alone, and the backend is {self._options.backend}.",
                "Use `fp8.start` and `fp8.stop`.",
                id="precision-needs-te",
            )

    def abandon(self) -> None:
        """Leave FP8 for the rest of the run, resumes included."""
        self._abandoned, self._scheduled = True, False
        self._set(False)

    def finish_batch(self) -> None:
        self._batches_on += self.on
        traced = self._applied.options.compile_keywords is not None and self._options.abilities.traceable
        if self.on and self._batches_on == 1 and not (traced or self._applied.switch.reached):
            warn(
                "No layer has run in FP8: they are in eval mode, or the model uses their weights directly.",
                id="fp8-not-reached",
            )
        in_tokens = any(time and time.endswith("tok") for time in (self._options.start, self._options.stop))
        if in_tokens and self._state.timestamp.token == 0:
            raise ComposerExtError(
                "`fp8.start` or `fp8.stop` is in tokens, and would never come.",
                "Composer has counted no token in this batch.",
                "Give the time in batches, or give the DataSpec a `get_num_tokens_in_batch`.",
                id="tokens-not-counted",
            )

    def warn_if_unused(self) -> None:
        if self._uses_fp8 and not self._batches_on and not self._reached(self._options.start):
            warn(
                f"The run has ended before `fp8.start: {self._options.start}`: no batch ran in FP8.",
                id="fp8-never-started",
            )

    def warn_if_off(self) -> None:
        """At fit start, where that is not what the schedule says, or will not change."""
        if self._scheduled and not self.on:
            warn(
                f"FP8 is off, because `state.precision` was set to {self._state.precision.value} in place of amp_fp8.",
                id="fp8-switched-off",
            )
        start, end = Time.from_timestring(self._options.start), self._state.max_duration
        if self._uses_fp8 and end is not None and start.unit == end.unit and start >= end:
            warn(
                f"FP8 will not turn on in this run: `fp8.start` is {start}, and the run ends at {end}.",
                id="fp8-starts-too-late",
            )

    def describe(self) -> str:
        around = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "fp32"}[self._dtype()]
        if self._device_type == "cpu":
            around += " (as always on a CPU)"
        if not self._uses_fp8:
            return around
        text = f"what is not FP8 runs in {around}; eval has no FP8"
        return f"{self._state.precision.value}; {text}" if self._follows_amp_fp8 else text

    def state_dict(self) -> dict[str, bool]:
        return {"on": self.on, "scheduled": self._scheduled, "abandoned": self._abandoned}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self._abandoned, self._scheduled = saved["abandoned"], saved["scheduled"]
        self._set(saved["on"])
        if self._abandoned:
            warn(
                "This run left FP8 after a non-finite step, and stays in bf16. Change `fp8.recipe` to try FP8 again.",
                id="fp8-abandoned",
            )

    def _set(self, on: bool) -> None:
        self._applied.switch.on = on
        if self._follows_amp_fp8:
            self._state.precision = Precision.AMP_FP8 if on else Precision.AMP_BF16

    def _reached(self, text: str) -> bool:
        time = Time.from_timestring(text)
        if time.unit == TimeUnit.DURATION:
            return float(self._state.get_elapsed_duration() or 0) >= time.value
        return self._state.timestamp.get(time.unit) >= time

    def _dtype(self) -> torch.dtype | None:
        if self._state.precision == Precision.FP32:
            return None
        return (
            torch.float16
            if self._state.precision == Precision.AMP_FP16
            else transform.autocast_dtype(self._device_type)
        )

    def _refuse_other_trainer(self, model: torch.nn.Module) -> None:
        taken_over = model is self._applied.model and model.logger is not self._logger
        if taken_over and self._uses_fp8 and model.training:
            raise ComposerExtError(
                "This model was converted to FP8 by another Trainer's fp8_ckpt.",
                "Without that Trainer, nothing would keep its scales and cached weights up to date.",
                "Call `fit` on that Trainer again, or load this model's state dict into a new model.",
                id="other-trainer",
            )

    def _wrap(self, method: str) -> None:
        """Composer's own amp_fp8 has one recipe and no bf16 autocast, and no event fires inside it."""
        model = self._applied.model
        original = unbound(model, method)

        def within_autocast(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if method == "forward":
                self._refuse_other_trainer(model)
                self._applied.switch.on = self.on
            with self._applied.autocast(self._device_type, self._dtype(), model.training and method != "eval_forward"):
                return original(model, *args, **kwargs)

        within_autocast.__name__ = method
        vars(model)[method] = MethodType(within_autocast, model)
