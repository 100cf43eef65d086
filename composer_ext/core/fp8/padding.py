"""FP8 matmuls take tokens in whole tiles, so other counts are padded inside the layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def call_padded(forward: Callable[[Tensor], Any], x: Tensor, multiple: int) -> Any:
    """`forward(x)`, padded with its last row, which changes neither a scale nor a gradient, even after a norm."""
    tokens = x.numel() // x.shape[-1]
    if tokens % multiple == 0:
        return forward(x)
    rows = x.reshape(tokens, -1)
    result = forward(torch.cat([rows, rows[-1:].detach().expand(-tokens % multiple, -1)]))

    def unpad(y: Any) -> Any:
        # A TE layer may return its bias beside its output.
        return y[:tokens].reshape(*x.shape[:-1], y.shape[-1]) if isinstance(y, Tensor) and y.dim() == 2 else y

    return tuple(map(unpad, result)) if isinstance(result, tuple) else unpad(result)
