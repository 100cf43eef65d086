"""What happens when a value is not finite. Composer itself trains on with a NaN loss, and saves the result.

There are three checks, which differ in cost:

- `StopOnDivergence` reads the loss after each update. That is free, so every run of the train script has it.
- `StepGuard` reads the loss and every gradient before the update, and so can skip it. `fp8_monitor` has one.
- `require_finite_weights` reads every weight before a save, since a finite loss says nothing of the last update.

Each gives the same answer on all ranks, so they stop together.
"""

import math
from collections.abc import Mapping

import torch
from composer import Callback, Logger, State
from composer.core import Precision
from composer.utils import dist, ensure_tuple
from torch import Tensor

from composer_ext.algorithm import FP8Checkpointing
from composer_ext.algorithm.toggle import Toggle
from composer_ext.core.dtensors import local
from composer_ext.errors import ComposerExtError, warn

_MOST_SKIPS_IN_A_ROW = 3


class StopOnDivergence(Callback):
    def batch_end(self, state: State, logger: Logger) -> None:
        # Composer has already averaged it over the ranks and brought it to the host.
        loss = state.total_loss_dict["loss/train/total"]
        if not math.isfinite(loss):
            raise _diverged(state, f"The loss is {loss} at batch {int(state.timestamp.batch)}.")


class StepGuard:
    """Keeps a batch with a non-finite loss or gradient from the weights: it stops the run, or `skips` the batch."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self._losses: list[Tensor] = []
        self._skipped_in_a_row = 0

    def start_batch(self) -> None:
        self._losses = []

    def add_microbatch(self, state: State) -> None:
        # As Composer has it: `total` where there is one, and else the sum.
        losses = state.loss.get("total", state.loss) if isinstance(state.loss, Mapping) else state.loss
        self._losses += [loss.detach().float().sum() for loss in ensure_tuple(losses)]

    def admit_update(self, state: State) -> bool:
        """False if the batch is skipped. Its gradients are then gone, and the run goes on in bf16."""
        parameters = [p for optimizer in state.optimizers for group in optimizer.param_groups for p in group["params"]]
        if not (culprit := self._not_finite(state, parameters)):
            self._skipped_in_a_row = 0
            return True
        problem = f"The {culprit} of batch {int(state.timestamp.batch)} is not finite."
        # Skipping the update does not undo what the forward wrote, as into BatchNorm's statistics.
        if buffer_has_nan := _on_any_rank(any(buffer.isnan().any() for buffer in state.model.buffers())):
            problem += " One of the model's buffers now holds a NaN too."
        self._skipped_in_a_row += 1
        if buffer_has_nan or not self.skips or self._skipped_in_a_row > _MOST_SKIPS_IN_A_ROW:
            raise _diverged(state, f"{problem} The run has stopped before the update.")
        toggle = _active_toggle(state)
        warn(f"{problem} It is skipped{', and the run goes on in bf16' if toggle else ''}.", id="batch-skipped")
        if toggle:
            toggle.abandon()
        for parameter in parameters:
            parameter.grad = None  # Optimizers leave such a parameter and its state alone.
        return False

    def _not_finite(self, state: State, parameters: list[Tensor]) -> str | None:
        # fp16's gradient scaler overflows on purpose, and skips those steps itself.
        scaled = state.precision == Precision.AMP_FP16
        gradients = [local(p.grad) for p in parameters if p.grad is not None and not scaled]
        gradients = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        loss = torch.stack(self._losses).sum()
        norm = torch.nn.utils.get_total_norm(gradients).to(loss)
        bad = (~torch.stack([loss, norm]).isfinite()).int()
        dist.all_reduce(bad, "MAX")
        bad_loss, bad_gradient = bad.tolist()  # Composer waits for the loss right after this event anyway.
        return "loss" if bad_loss else "gradient" if bad_gradient else None


def require_finite_weights(state: State) -> None:
    """Diverged weights must not take the place of the last good checkpoint."""
    # A NaN or an infinity shows in the extremes. That is one pass over the weights, and one wait for the GPU.
    shards = (local(parameter).detach() for parameter in state.model.parameters())
    extremes = [extreme.float() for shard in shards if shard.numel() for extreme in shard.aminmax()]
    if _on_any_rank(bool(extremes) and not torch.stack(extremes).isfinite().all()):
        batch = int(state.timestamp.batch)
        raise _diverged(state, f"A weight is not finite after batch {batch}, so no checkpoint was saved.")


def _on_any_rank(condition: bool) -> bool:
    return any(dist.all_gather_object(condition))


def _active_toggle(state: State) -> Toggle | None:
    """fp8_ckpt's switch, if FP8 is on."""
    toggles = (algorithm.toggle for algorithm in state.algorithms if isinstance(algorithm, FP8Checkpointing))
    return next((toggle for toggle in toggles if toggle.on), None)


def _diverged(state: State, problem: str) -> ComposerExtError:
    cause = "The run has diverged without FP8."
    fix = "Resume from an earlier checkpoint with a lower learning rate, a longer warm-up or gradient_clipping."
    if _active_toggle(state):
        cause = "FP8 may have overflowed, or the run has diverged."
        fix += (
            " To see whether FP8 is the cause, rerun with algorithms.fp8_ckpt.fp8.backend=none. If it is, put the "
            "layers that fp8_monitor names under `fp8.exclude`, or give fp8_monitor `on_nonfinite: skip`."
        )
    return ComposerExtError(problem, cause, fix, id="not-finite")
