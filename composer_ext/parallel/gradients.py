"""End each step with the gradients that one process would have, whichever parameters each rank has used.

Ranks hand in zeros for what they did not use. One small all-reduce a step then tells which parameters no rank used,
and those lose their gradient again. Only a rank that left a parameter unused waits for the answer.
"""

import zlib

import torch
from composer import Callback, Logger, State
from composer.utils import dist
from torch import Tensor

from composer_ext.errors import ComposerExtError
from composer_ext.optim.idle_state import add_idle_state
from composer_ext.parallel.usage import Usage, track_usage


class Gradients(Callback):
    """It comes before other callbacks, which then see the final gradients."""

    def __init__(self) -> None:
        self._usage: Usage | None = None
        # A checksum of the order of FSDP's units on this rank, and the sum of all ranks' checksums.
        self._order: tuple[int, Tensor] | None = None

    @classmethod
    def of(cls, state: State) -> "Gradients":
        """The run's own, or else a new one, which joins its callbacks."""
        for callback in state.callbacks:
            if isinstance(callback, Gradients):
                return callback
        state.callbacks.insert(0, added := cls())
        return added

    def fit_start(self, state: State, logger: Logger) -> None:
        self.close(state, logger)
        self._usage = track_usage(state.model)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if self._usage:
            self._usage.start_step()

    def before_backward(self, state: State, logger: Logger) -> None:
        if self._usage:
            state.loss = self._usage.start_backward(state.loss)

    def after_backward(self, state: State, logger: Logger) -> None:
        """Until this has run, ranks may have started different numbers of DDP's reductions. Call it before another."""
        if self._usage:
            self._usage.finish_backward()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._settle(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        # Composer has waited for the loss by now, so the copy to the host is done. No checkpoint has been saved yet.
        if self._order and self._order[1].tolist() != self._order[0] * dist.get_world_size():
            raise ComposerExtError(
                f"In batch {int(state.timestamp.batch)}, the ranks did not run the same FSDP units in the same order.",
                "All ranks gather a unit together. Where the data decides which units run, their weights get mixed.",
                "Choose units that every rank runs, such as the module around the choice: see fp8_ckpt's `fsdp_units`.",
                id="fsdp-units-differ",
            )
        for optimizer in state.optimizers:
            add_idle_state(optimizer)

    def fit_end(self, state: State, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._usage:
            self._usage.close()
        self._usage = self._order = None

    def _settle(self, state: State, addend: Tensor | None = None) -> Tensor | None:
        """Drops the gradients that no rank computed. Where that takes an all-reduce, it also sums `addend`."""
        if (usage := self._usage) is None:
            return None
        parameters = usage.parameters()
        unused = [it.requires_grad and index not in usage.used for index, it in enumerate(parameters)]
        order = zlib.crc32(repr(usage.unit_calls).encode())
        device = "cuda" if state.device.name == "gpu" else "cpu"
        sums = torch.tensor([0, order, *unused], dtype=torch.float64).to(device, non_blocking=True)
        if addend is not None:
            sums[0] = addend
        dist.all_reduce(sums, "SUM")
        self._order = (order, sums[1].to("cpu", non_blocking=True)) if usage.unit_calls else None
        if any(unused):
            for index, ranks in enumerate(sums[2:].tolist()):
                if ranks == dist.get_world_size():
                    usage.drop_gradient(index, parameters[index])
        return sums[0]
