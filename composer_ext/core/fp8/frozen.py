"""An FP8 layer whose weight is frozen, as under LoRA.

torchao's backward always computes the weight's gradient, which is a third of the layer's matmuls, and keeps the input
for it. The compiler removes both. This does the same for a layer that is not compiled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def frozen_forward(layer: Any, input: Tensor) -> Tensor:
    """`layer.forward_in_fp8(input)`, with `layer.input_gradient(gradient, weight)` as its backward."""
    return _Frozen.apply(layer, input, layer.bias)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, input: Tensor, bias: Tensor | None) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(layer.weight)
        return layer.forward_in_fp8(input)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        (weight,), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        _, for_input, for_bias = ctx.needs_input_grad
        return (
            None,
            ctx.layer.input_gradient(rows, weight).reshape(*gradient.shape[:-1], -1) if for_input else None,
            rows.sum(0) if for_bias else None,
        )
