"""Cross-entropy fused with the output layer.

Logits are a language model's largest tensor: tokens × vocabulary. Their gradient, softmax minus one-hot, is known
as soon as they are. So forward makes the logits of a chunk of tokens, turns them into their gradient in place, passes
that on to the hidden states and the weight, and frees them. Nothing is computed twice, and backward only scales.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from composer_ext.core.autocast import compute_dtype
from composer_ext.train.models.loss_kernel import IGNORED, LogitShape, chunk_loss

# Each chunk's matmuls read the weight and its gradient once more, which fewer rows than these can't hide.
_FEWEST_ROWS, _MOST_ROWS = 2048, 8192
# The weight's gradient is summed inside the matmul, in its own type, over at most this many chunks; then in fp32.
_CHUNKS_A_SUM = 4
# fp16 could overflow in a sum over more tokens, and no loss scale would help: the sum is taken before it.
_MOST_FP16_ROWS = 4096


def next_tokens(labels: Tensor) -> Tensor:
    """Each position's target: the label after it."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED).long()


def plain_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss summed over targets, from all the logits at once."""
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def fused_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: LogitShape
) -> Tensor:
    """`plain_cross_entropy(shape.apply(linear(hidden, weight, bias)), targets)`, with few logits alive at a time."""
    wanted = [
        tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in (hidden, weight, bias)
    ]
    return _FusedCrossEntropy.apply(
        hidden.flatten(0, -2), weight, bias, targets.flatten(), shape, compute_dtype(weight), wanted
    )


def chunk_rows(tokens: int, dtype: torch.dtype) -> int:
    """A quarter of the tokens, within limits, in whole tiles of a matmul."""
    rows = 128 * -(-tokens // (128 * _CHUNKS_A_SUM))
    return min(max(rows, _FEWEST_ROWS), _MOST_FP16_ROWS if dtype == torch.float16 else _MOST_ROWS)


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: LogitShape,
        dtype: torch.dtype,
        wanted: list[bool],
    ) -> Tensor:
        ctx.scale, ctx.dtypes = shape.scale, (hidden.dtype, weight.dtype, None if bias is None else bias.dtype)
        # Matmuls run in `dtype`; the softmax and the loss's sum are `wide`.
        wide = torch.promote_types(dtype, torch.float32)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        total = hidden.new_zeros((), dtype=wide)
        d_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
        d_weight = hidden.new_empty(weight.shape) if wanted[1] else None
        d_bias = hidden.new_zeros(len(weight), dtype=wide) if wanted[2] else None
        d_weight_wide = None
        rows = chunk_rows(len(hidden), dtype)
        rows_a_sum = {torch.bfloat16: _CHUNKS_A_SUM * rows, torch.float16: rows}.get(dtype, len(hidden))
        for start in range(0, len(hidden), rows):
            states = hidden[start : start + rows]
            logits = functional.linear(states, weight, bias)
            # Not in place: with `+=`, torch 2.11 compiles this function to zero gradients.
            total = total + chunk_loss(logits, targets[start : start + rows], shape.scale, shape.cap, any(wanted))
            if d_hidden is not None:
                d_hidden[start : start + rows] = logits @ weight
            if d_weight is not None:
                new_sum = start % rows_a_sum == 0
                if start and new_sum:
                    d_weight_wide = d_weight.to(wide) if d_weight_wide is None else d_weight_wide.add_(d_weight)
                d_weight.addmm_(logits.T, states, beta=0 if new_sum else 1)
            if d_bias is not None:
                d_bias = d_bias + logits.new_ones(len(logits)) @ logits
            del logits  # before the next chunk's are made
        if d_weight is not None and d_weight_wide is not None:
            d_weight = d_weight_wide.add_(d_weight)
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # With a dimension, the factor keeps its fp32. As a scalar it would be rounded to the gradient's type.
        factor = (d_total * ctx.scale)[None]
        gradients = [
            None if saved is None else _scaled(saved, factor, dtype)
            for saved, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if gradient.dtype.itemsize < dtype.itemsize:
        return gradient * factor
    # In place, to spare a copy of the weight. A second backward through the same loss is then torch's error.
    return gradient.mul_(factor)
