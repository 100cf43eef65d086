"""End each step with the gradients that one process would have, whichever parameters each rank has used.

Ranks hand in zeros for what they did not use. One small all-reduce a step then tells which parameters no rank used,
and those lose their gradient again, as do idle experts that ran grouped. The host waits for the answer only on a rank
that left a parameter unused or has such experts.
"""

import zlib

import torch
from composer import Callback, Logger, State
from composer.algorithms.sam import SAMOptimizer
from composer.utils import dist
from torch import Tensor

from composer_ext.compat.composer import device_type_of
from composer_ext.core.dtensors import local
from composer_ext.core.grouped.idle import Tallies
from composer_ext.errors import ComposerExtError
from composer_ext.optim.idle_state import add_idle_state
from composer_ext.parallel.usage import Usage, track_usage


class Gradients(Callback):
    """It comes before other callbacks, which then see the final gradients."""

    def __init__(self) -> None:
        self._usage: Usage | None = None
        self._tallies: Tallies | None = None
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
        self._usage, self._tallies = track_usage(state.model), Tallies(state.model)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if self._usage:
            self._usage.start_step()
        if self._tallies:
            self._tallies.start_step(device_type_of(state.device))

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
        if self._tallies:
            self._tallies.finish_step()
        self._usage = self._tallies = self._order = None

    def _settle(self, state: State, addend: Tensor | None = None) -> Tensor | None:
        """Drops the gradients that no rank computed. Where that takes an all-reduce, it also sums `addend`."""
        usage = self._usage
        experts, loads = self._tallies.finish_step() if self._tallies else ([], [])
        if usage is None and not experts:
            return None
        parameters, used, unit_calls = (usage.parameters(), usage.used, usage.unit_calls) if usage else ([], set(), [])
        unused = [it.requires_grad and index not in used for index, it in enumerate(parameters)]
        order = zlib.crc32(repr(unit_calls).encode())
        sums = torch.tensor([0, order, *unused], dtype=torch.float64).to(
            device_type_of(state.device), non_blocking=True
        )
        if addend is not None:
            sums[0] = addend
        if experts:
            sums = torch.cat([sums, torch.cat(loads) == 0])
        dist.all_reduce(sums, "SUM")
        self._order = (order, sums[1].to("cpu", non_blocking=True)) if unit_calls else None
        # SAM moves the weights between its two passes, and moves back only those that have a gradient in both.
        if (any(unused) or experts) and not any(isinstance(it, SAMOptimizer) for it in state.optimizers):
            idle: list[Tensor] = []
            for index in (sums[2:] == dist.get_world_size()).nonzero().flatten().tolist():
                if usage and index < len(parameters):
                    usage.require_skippable(index)
                    idle.append(parameters[index])
                else:
                    idle += experts[index - len(parameters)].parameters()
            _drop_zero_gradients(idle)
        return sums[0]


def _drop_zero_gradients(parameters: list[Tensor]) -> None:
    """Optimizers then leave these and their state alone. What is not zero came another way, as from a penalty."""
    if gradients := {it: local(it.grad) for it in parameters if it.grad is not None}:
        has_values = torch.stack([gradient.any() for gradient in gradients.values()]).tolist()
        for parameter, keep in zip(gradients, has_values, strict=True):
            if not keep:
                parameter.grad = None
