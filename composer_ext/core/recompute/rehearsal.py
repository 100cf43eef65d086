"""The guard for compiled blocks: one eager forward, which leaves no trace, shows how far they can be compiled.

A traced recompute is part of the compiled backward, where nothing can be put back or compared. It repeats the forward
only if the block changes no state, and the compiler knows of all its random numbers. And a compiled backward may read
a buffer that its forward has since overwritten, which autograd does not notice under a checkpoint.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.overrides import TorchFunctionMode

from composer_ext.compat.collected_outputs import collecting_nothing
from composer_ext.compat.dispatch import is_attention, unmarked_custom_operation
from composer_ext.core.recompute.call import Arguments
from composer_ext.core.recompute.keep import default_generator
from composer_ext.core.recompute.state import Snapshot
from composer_ext.core.recompute.tensors import put_tensors, take_tensors


class Obstacle(NamedTuple):
    what: str
    # Otherwise the block can still be compiled inside its checkpoint.
    needs_eager: bool = False


def find_obstacle(
    module: nn.Module, forward: Callable[..., Any], arguments: Arguments, keeps_attention: bool
) -> Obstacle | None:
    """What the module does that a compiled recompute would get wrong."""
    if any(isinstance(inner, FSDPModule | FullyShardedDataParallel) for inner in list(module.modules())[1:]):
        return None  # Such a block is never one graph, and FSDP would take the rehearsal for a real forward.
    inputs, template = take_tensors(arguments)
    generator = default_generator([*inputs, *module.parameters()][-1].device)
    start = generator.get_state()

    def rehearse() -> tuple[bool, bool, bool]:
        """Whether it overwrites a tensor, changes other state, and draws random numbers."""
        snapshot = Snapshot(module, template, written=set(), learns=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), snapshot.put_back(), collecting_nothing():
            args, kwargs = put_tensors(template, [tensor.clone() for tensor in inputs])
            try:
                forward(module, *args, **kwargs)
                return (
                    snapshot.wrote_tensors(),
                    snapshot.changed_others(),
                    not torch.equal(generator.get_state(), start),
                )
            finally:
                generator.set_state(start)

    overwrites, changes_state, draws = rehearse()
    if overwrites:
        return Obstacle("overwrites one of its buffers in forward", needs_eager=True)
    if changes_state:
        return Obstacle("changes its own state in forward")
    if draws:
        with _HiddenDraws(generator) as hidden:
            rehearse()
        for operation in hidden.operations:
            if not (keeps_attention and is_attention(operation)):
                return Obstacle(f"draws random numbers in {operation}, which the compiler would not replay")
    return None


class _HiddenDraws(TorchFunctionMode):
    """Finds operations that draw random numbers and don't declare it, as flash-attn's do for dropout."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator
        self.operations: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = unmarked_custom_operation(function)
        if operation is None:
            return function(*args, **(kwargs or {}))
        before = self._generator.get_state()
        result = function(*args, **(kwargs or {}))
        if not torch.equal(self._generator.get_state(), before):
            self.operations.append(operation)
        return result
