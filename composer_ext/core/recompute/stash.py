"""Hold a tensor from forward to backward, on its device or in host memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from composer_ext.compat.autograd import write_count
from composer_ext.errors import ComposerExtError


class Stashed:
    def __init__(self, tensor: Tensor, offload: bool) -> None:
        self._requires_grad = tensor.requires_grad
        self._tensor = tensor.detach()
        self._home = None
        if offload and type(tensor) is Tensor and tensor.numel():
            # The whole span moves, so that strides, and with them the choice of kernels, stay the same.
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            host = torch.empty(span, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self._tensor = host.copy_(self._tensor.as_strided((span,), (1,)), non_blocking=True)
            self._home = tensor.device, tensor.shape, tensor.stride()
        self._versions = versions([self._tensor])

    def get(self) -> Tensor:
        require_unchanged([self._tensor], self._versions)
        if self._home:
            device, shape, stride = self._home
            self._tensor = self._tensor.to(device, non_blocking=True).as_strided(shape, stride)
            self._home, self._versions = None, versions([self._tensor])
        return self._tensor.detach().requires_grad_(self._requires_grad)


def offloading(moves: Callable[[Tensor], bool]) -> saved_tensors_hooks:
    """A context in which what autograd saves goes to the host, if `moves` says so."""
    return saved_tensors_hooks(lambda tensor: Stashed(tensor, moves(tensor)), Stashed.get)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [write_count(tensor) for tensor in tensors]


def require_unchanged(tensors: Sequence[Tensor], before: list[int]) -> None:
    if versions(tensors) != before:
        raise ComposerExtError(
            "The input of a checkpointed module was changed in place, so its recompute would differ.",
            "The model writes to that tensor, as `x += y` does, between the module's start and backward.",
            "Write `x = x + y` there, or checkpoint other modules with `checkpoint.targets`.",
            id="input-changed-in-place",
        )
