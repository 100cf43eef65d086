"""Context parallelism: neighbouring ranks split each sequence between them.

Every layer but attention works on one token at a time, so a rank runs it on its own tokens. Before attention, an
all-to-all trades a part of the tokens with all the heads for all the tokens with a part of the heads, and a second one
trades back (Jacobs et al., 2023, "DeepSpeed Ulysses"). The kernel sees whole sequences, so masks, windows and packed
documents need no change, and every rank has the same work.
"""

from math import gcd
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.mesh import own_group

# By degree. A model holds no process group, so that it can be copied, and traced without one.
_GROUPS: dict[int, dist.ProcessGroup] = {}


def connect(ranks: RankLayout, device_type: str) -> None:
    """Make the groups that share sequences. Every rank must call this before a split model runs."""
    grid = torch.arange(ranks.world_size, device="cpu").view(-1, ranks.context_parallel_size)
    # Never DDP's own group: a rank with an unused parameter starts DDP's reductions later than the others do.
    _GROUPS[ranks.context_parallel_size] = own_group(grid, device_type)


@torch.library.custom_op("composer_ext::all_to_all", mutates_args=())
def all_to_all(sent: Tensor) -> Tensor:
    """Send `sent[i]` to the group's rank i. As an operator, it can be compiled and run on fake tensors."""
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous(), group=_GROUPS[len(sent)])
    return received


@all_to_all.register_fake
def _all_to_all_shape(sent: Tensor) -> Tensor:
    return sent.new_empty(sent.shape)


def _all_to_all_backward(ctx: Any, gradient: Tensor) -> Tensor:
    return all_to_all(gradient)


all_to_all.register_autograd(_all_to_all_backward)


class SequenceSplit(NamedTuple):
    """One rank's place among those that share a sequence. At degree 1, every method leaves its input as it is."""

    degree: int = 1
    rank: int = 0

    def padded(self, rows: Tensor, value: int = 0) -> Tensor:
        """[batch, length], filled up at the end until the ranks can share it evenly."""
        missing = -rows.shape[1] % self.degree
        return functional.pad(rows, (0, missing), value=value) if missing else rows

    def share(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's part of the tokens or the heads along `dim`."""
        return whole if self.degree == 1 else whole.chunk(self.degree, dim)[self.rank]

    def own(self, rows: Tensor, value: int = 0) -> Tensor:
        """This rank's tokens of [batch, length], padded with `value`."""
        return rows if self.degree == 1 else self.share(self.padded(rows, value), 1).contiguous()

    def gather_tokens(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """From [batch, length / degree, heads, width] to [batch, length, heads / degree, width], in one collective."""
        if self.degree == 1:
            return query, key, value
        # With fewer key-value heads than ranks, several ranks need the same one.
        repeats = self.degree // gcd(key.shape[2], self.degree)
        parts = [query, *(repeat_heads(part, repeats) for part in (key, value))]
        by_rank = [part.flatten(2).unflatten(2, (self.degree, -1)).movedim(2, 0) for part in parts]
        received = all_to_all(torch.cat(by_rank, -1)).movedim(0, 1).flatten(1, 2)
        pieces = received.split([piece.shape[-1] for piece in by_rank], -1)
        return tuple(piece.unflatten(-1, (-1, part.shape[-1])) for piece, part in zip(pieces, parts, strict=True))

    def gather_heads(self, mixed: Tensor) -> Tensor:
        """The way back, for attention's output."""
        if self.degree == 1:
            return mixed
        return all_to_all(mixed.unflatten(1, (self.degree, -1)).movedim(1, 0)).movedim(0, 2).flatten(2, 3)

    def total(self, values: Tensor) -> Tensor:
        """The sum of a small tensor over the ranks."""
        return values if self.degree == 1 else all_to_all(values.expand(self.degree, *values.shape)).sum(0)


def repeat_heads(x: Tensor, repeats: int) -> Tensor:
    """Each head of [batch, length, heads, width], so many times in a row."""
    return x if repeats == 1 else x.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3)
