"""Several layers' weights as one matrix."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Adjacent:
    """Moves Parameters next to each other in memory, so that joining them copies nothing while they stay there.

    Each keeps a storage of its own, so to whatever saves or copies them they are separate tensors.
    """

    def __init__(self, parts: Sequence[nn.Parameter]) -> None:
        self._storage: Any = lambda: None
        first = parts[0]
        alike = all(
            type(part.data) is Tensor and (part.dtype, part.device) == (first.dtype, first.device) for part in parts
        )
        if len({*parts}) == len(parts) > 1 and alike and not first.is_meta:
            matrix = torch.cat([part.data for part in parts])
            for part, rows in zip(parts, matrix.split([len(part) for part in parts]), strict=True):
                part.data = torch.from_dlpack(rows)
            # Weak, so that the memory goes when FSDP replaces the Parameters.
            self._storage = weakref.ref(matrix.untyped_storage())

    def view(self, parts: Sequence[Tensor]) -> Tensor | None:
        if (storage := self._storage()) is None:
            return None
        address = storage.data_ptr()
        for part in parts:
            if part.data_ptr() != address or not part.is_contiguous():
                return None
            address += part.nbytes
        return _View.apply(storage, *parts)


class _View(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, storage: torch.UntypedStorage, *parts: Tensor) -> Tensor:
        ctx.rows, width = [len(part) for part in parts], parts[0].shape[1]
        return parts[0].new_empty(0).set_(storage, 0, (sum(ctx.rows), width), (width, 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.rows)


class Joined:
    """A view where the parts are adjacent. Otherwise a copy, which takes memory only while a kernel reads it."""

    def __init__(self, parts: Sequence[Tensor], adjacent: Adjacent | None = None) -> None:
        view = parts[0] if len(parts) == 1 else adjacent.view(parts) if adjacent else None
        self._copied = parts if view is None else ()
        self.tensor: Tensor = torch.cat(list(parts)) if view is None else view

    def free_until_backward(self, output: Tensor, backward_reads_it: bool) -> None:
        """TE's autograd node holds the matrix until the whole graph goes: every block's at once, and not sharded."""
        if not self._copied or output.grad_fn is None:
            return
        # Through `.data`, the refill does not count as a write to a saved tensor.
        parts, matrix, size = [part.detach() for part in self._copied], self.tensor.data, self.tensor.nbytes

        def free(*_: Any) -> None:
            matrix.untyped_storage().resize_(0)

        def refill(*_: Any) -> None:
            matrix.untyped_storage().resize_(size)
            torch.cat(parts, out=matrix)

        free()
        if backward_reads_it:
            # A hook on the node runs after those on its output, by which FSDP gathers the parts again.
            output.grad_fn.register_prehook(refill)
            output.grad_fn.register_hook(free)
