"""End a recompute before a region's last feed-forward, whose last matmul backward does not need.

That layer then recomputes itself, from its input, as far as its activation. Only the input goes through the
region's checkpoint. This is for the non-reentrant mode, where a recompute has no output to deliver.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class _Enough(Exception):
    """The recompute has produced all that backward will ask for."""


class _Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@dataclass
class Tail:
    """For one call of a region: its forward, and its recompute."""

    _calls: int = 0
    # The call whose backward set off the recompute. Had anything later saved a tensor, that would have come first.
    _asked_by: int | None = None

    def run_region(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        self._calls = 0
        try:
            return function(*tensors)
        except _Enough:
            return None

    def run_layer(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`layer` must save `x` and its weights, and nothing else. `x` must need a gradient."""
        self._calls += 1
        held = _Held.apply(x.contiguous())
        if self._calls == self._asked_by:
            raise _Enough
        call, identity, node = self._calls, id(held), held.grad_fn

        def unpack(weight: Tensor | None) -> Tensor:
            if weight is not None:
                return weight
            self._asked_by = call
            return node.saved_tensors[0]

        with saved_tensors_hooks(lambda tensor: None if id(tensor) == identity else tensor, unpack):
            return layer(held)
