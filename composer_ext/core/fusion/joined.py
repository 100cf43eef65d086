"""Several layers' weights as one matrix, which takes memory only while a kernel reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Joined:
    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = parts
        self.tensor = torch.cat(list(parts)) if len(parts) > 1 else parts[0]

    def free_until_backward(self, output: Tensor, backward_reads_it: bool) -> None:
        """TE's autograd node holds the matrix until the whole graph goes: every block's at once, and not sharded."""
        if len(self._parts) == 1 or output.grad_fn is None:
            return
        # Through `.data`, the refill does not count as a write to a saved tensor.
        parts, matrix, size = [part.detach() for part in self._parts], self.tensor.data, self.tensor.nbytes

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
