"""FP8 matmuls take tokens in whole tiles, so other counts are padded inside the layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def call_padded(forward: Callable[[Tensor], Any], x: Tensor, multiple: int) -> Any:
    """`forward(x)`, padded with its last row, which changes neither a scale nor a gradient, even after a norm."""
    tokens = x.numel() // x.shape[-1]
    if tokens % multiple == 0:
        return _writable(forward(x))
    rows = x.reshape(tokens, -1)
    result = _writable(forward(torch.cat([rows, rows[-1:].detach().expand(-tokens % multiple, -1)])))

    def unpad(y: Any) -> Any:
        # A TE layer may return its bias beside its output.
        return y[:tokens].reshape(*x.shape[:-1], y.shape[-1]) if isinstance(y, Tensor) and y.dim() == 2 else y

    return tuple(map(unpad, result)) if isinstance(result, tuple) else unpad(result)


def _writable(result: Any) -> Any:
    """TE and torchao return a view made inside a Function, which autograd lets no one change in place. Llama 4 does."""
    return _Alias.apply(result) if isinstance(result, Tensor) else result


class _Alias(torch.autograd.Function):
    """The same memory and count of writes, but no view."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
