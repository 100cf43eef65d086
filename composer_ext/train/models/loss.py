"""Cross-entropy fused with the output layer.

Logits are a language model's largest tensor: tokens × vocabulary. Their gradient, softmax minus one-hot, is known
as soon as they are. So forward makes the logits of a chunk of tokens, turns them into their gradient in place, passes
that on to the hidden states and the weight, and frees them. Nothing is computed twice, and backward only scales.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

IGNORED = -100


class LogitShape(NamedTuple):
    """What a model does to its logits after the output layer: multiply by `scale`, then bound by `cap` with tanh."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def next_tokens(labels: Tensor) -> Tensor:
    """Each position's target: the label after it."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED).long()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matmul on `tensor` would run here."""
    device = tensor.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else tensor.dtype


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


def chunk_rows(tokens: int) -> int:
    # Each chunk reads the weight and its gradient once more, which a matmul of under 256 rows can't hide.
    return min(max(-(-tokens // 8), 256), 4096)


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
        # Matmuls run in `dtype`; the softmax and all sums are `wide`.
        wide = torch.promote_types(dtype, torch.float32)
        d_hidden, d_weight, d_bias = (
            tensor.new_zeros(tensor.shape, dtype=wide) if tensor is not None and want else None
            for tensor, want in zip((hidden, weight, bias), wanted, strict=True)
        )
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        counted = (targets != IGNORED)[:, None]
        targets = targets[:, None].where(counted, 0)
        total = hidden.new_zeros((), dtype=wide)
        rows = chunk_rows(len(hidden))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            states, count = hidden[chunk], counted[chunk]
            logits = states @ weight.T
            if bias is not None:
                logits += bias.to(dtype)
            losses = _losses(logits, targets[chunk], shape, wide, to_gradient=any(wanted))
            # Not in place: with `+=`, torch 2.11 compiles this function to zero gradients.
            total = total + losses.where(count, 0).sum()
            # Ignored tokens are zeroed on the narrow side of each product, which spares a pass over the logits.
            if d_hidden is not None:
                d_hidden[chunk] = logits @ weight * count
            if d_weight is not None:
                d_weight.add_(logits.T @ (states * count))
            if d_bias is not None:
                d_bias += count[:, 0].to(dtype) @ logits
            del logits  # before the next chunk's are made
        ctx.scale = shape.scale
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # In place, to spare a copy of the weight. A second backward through the same loss is then torch's error.
        factor = d_total * ctx.scale
        gradients = [None if saved is None else saved.mul_(factor) for saved in ctx.saved_tensors]
        return *gradients, None, None, None, None


def _losses(logits: Tensor, targets: Tensor, shape: LogitShape, wide: torch.dtype, *, to_gradient: bool) -> Tensor:
    """Each row's loss. Overwrites the logits, if asked with the loss's gradient less the factor `shape.scale`."""
    scores = logits.to(wide)
    slope = None
    if shape.cap:
        scores.mul_(shape.scale / shape.cap).tanh_()
        slope = scores.square().neg_().add_(1)
        scores.mul_(shape.cap)
    elif shape.scale != 1:
        scores.mul_(shape.scale)
    torch.log_softmax(scores, -1, out=scores)
    picked = scores.gather(1, targets)
    if to_gradient:
        scores.exp_().scatter_(1, targets, picked.expm1())
        if slope is not None:
            scores.mul_(slope)
        if scores is not logits:
            logits.copy_(scores)
    return -picked
