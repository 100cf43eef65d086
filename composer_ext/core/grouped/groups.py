"""Sort tokens into one group of rows for each expert, and back again.

No shape depends on the routing, so the host never waits for the device, a block compiles into one graph, and the
memory is the same under any imbalance. Both directions are gathers, in backward too, so no sum has a varying order.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Groups(NamedTuple):
    """A slot is one of a token's choices. A row is a slot, or zeros that pad a group."""

    loads: Tensor
    """For each expert, how many slots chose it."""
    ends: Tensor
    """For each expert, the row at which its group ends, as int32."""
    row_of_slot: Tensor
    """By token and choice."""
    slot_of_row: Tensor
    """For padding, the number of slots."""

    def expert_of_row(self) -> Tensor:
        rows = torch.arange(len(self.slot_of_row), dtype=self.ends.dtype, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)


def sort_into_groups(choices: Tensor, experts: int, tile: int) -> Groups:
    """`choices` has each token's experts. A group has one or more whole tiles, so no kernel meets an empty one."""
    chosen = choices.flatten().long()
    slots = len(chosen)
    rows = (slots // tile + experts) * tile
    loads = chosen.new_zeros(experts).scatter_add(0, chosen, torch.ones_like(chosen))
    sizes = ((loads + tile - 1) // tile).clamp(min=1) * tile
    padding_before = (sizes - loads).cumsum(0) - (sizes - loads)
    in_order, order = chosen.sort(stable=True)
    places = torch.arange(slots, device=chosen.device) + padding_before[in_order]
    return Groups(
        loads,
        # The last group takes the rows that are left over, which the kernels would otherwise leave uninitialised.
        F.pad(sizes.cumsum(0)[:-1], (0, 1), value=rows).int(),
        torch.zeros_like(places).scatter(0, order, places).view(choices.shape),
        chosen.new_full((rows,), slots).scatter(0, places, order),
    )


def spread(tokens: Tensor, groups: Groups) -> Tensor:
    """The groups' rows, each a copy of its token."""
    return _Spread.apply(tokens, groups.row_of_slot, groups.slot_of_row)


def combine(rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """For each token, the sum of its rows, each times the router's weight for that choice."""
    return _Combine.apply(rows, weights.to(rows.dtype), groups.row_of_slot, groups.slot_of_row)


def tallied(weights: Tensor, tally: Tensor, groups: Groups) -> Tensor:
    """The router's `weights`, whose backward adds each expert's load to `tally.grad`."""
    return _Tally.apply(weights, tally, groups.loads)


class _Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, tally: Tensor, loads: Tensor) -> Tensor:
        ctx.save_for_backward(loads)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (loads,) = ctx.saved_tensors
        return gradient, loads.float(), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot)
        return _take(tokens, slot_of_row // row_of_slot.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (row_of_slot,) = ctx.saved_tensors
        return gradient[row_of_slot].sum(1, dtype=gradient.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, row_of_slot, slot_of_row)
        # With no dtype, CUDA's autocast would first copy the terms to fp32. The sum is formed in fp32 either way.
        return (rows[row_of_slot] * weights.unsqueeze(-1)).sum(1, dtype=rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, weights, row_of_slot, slot_of_row = ctx.saved_tensors
        by_row = _take(gradient, slot_of_row // row_of_slot.shape[1])
        for_weights = (by_row * rows).sum(1, dtype=rows.dtype)[row_of_slot]
        return by_row * _take(weights.reshape(-1, 1), slot_of_row), for_weights, None, None


def _take(matrix: Tensor, indices: Tensor) -> Tensor:
    """Rows of the matrix, and zeros for the index after its last."""
    return F.pad(matrix, (0, 0, 0, 1)).index_select(0, indices)
