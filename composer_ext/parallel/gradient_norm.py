"""The gradient's norm, computed once a step for both the log and the clipping."""

from typing import Any

import torch
from composer import Event, Logger, State, algorithms
from torch import Tensor

from composer_ext.compat.optim import foreach_mul_
from composer_ext.core.dtensors import local
from composer_ext.parallel.gradients import Gradients
from composer_ext.parallel.layout import RankLayout


class GradientNorm(Gradients):
    """Logs `grad_norm`, before clipping and without fp16's scale. Shards add it up in the all-reduce of `Gradients`."""

    def __init__(self, ranks: RankLayout) -> None:
        super().__init__()
        self._ranks = ranks
        self._norm: Tensor | None = None
        self._on_host = torch.zeros(())

    def before_train_batch(self, state: State, logger: Logger) -> None:
        super().before_train_batch(state, logger)
        self._norm = None

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self.norm(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        super().batch_end(state, logger)
        assert state.previous_timestamp is not None
        # Composer has waited for the loss, so the copy is done. It logged the loss under the previous step.
        metrics: dict[str, Any] = {"grad_norm": self._on_host}
        logger.log_metrics(metrics, step=int(state.previous_timestamp.batch))

    def norm(self, state: State) -> Tensor:
        """On the device. Every rank must ask, after the step's last backward."""
        if self._norm is None:
            self._norm = torch.nn.utils.get_total_norm(_local_gradients(state))
            squares = self._settle(state, self._norm.square())
            if self._ranks.shards > 1:
                assert squares is not None
                self._norm = (squares / self._ranks.replicas).sqrt().float()
            self._on_host = self._norm.to("cpu", non_blocking=True)
        return self._norm


class GradientClipping(algorithms.GradientClipping):
    """Composer's, which would compute the norm again and keep it to itself. Its name is a key in checkpoints."""

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event != Event.AFTER_TRAIN_BATCH:
            return
        [measure] = (callback for callback in state.callbacks if isinstance(callback, GradientNorm))
        norm = measure.norm(state)
        if self.clipping_type != "norm":
            super().apply(event, state, logger)
        elif gradients := _local_gradients(state):
            foreach_mul_(gradients, (self.clipping_threshold / (norm + 1e-6)).clamp(max=1))  # As torch clips.


def _local_gradients(state: State) -> list[Tensor]:
    return [local(parameter.grad) for parameter in state.model.parameters() if parameter.grad is not None]
