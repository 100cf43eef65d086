"""What TE's kernels allocate, move and keep for backward. The values mean nothing: these run on fake tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from composer_ext.compat.tracing import FP8_MATMUL
from composer_ext.core.autocast import compute_dtype

# An FP8 weight outlives the step, is kept from forward to backward, or is made again in backward.
WeightUse = Literal["cached", "kept", "requantized"]
# Bytes of scale for each value, in recipes that have a scale a tile.
_SCALE_BYTES = {"blockwise": 4 / 128, "mxfp8": 1 / 32}


@dataclass(frozen=True)
class Matmul:
    weight_use: WeightUse
    recipe: str
    kept_layouts: int = 1
    """Of its input."""
    skips_product: bool = False

    @property
    def is_block_scaled(self) -> bool:
        return self.recipe in _SCALE_BYTES

    def run(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
        """On the weights of one or more layers, joined."""
        return _Matmul.apply(self, x, *weights, *biases)

    def run_grouped(self, rows: Tensor, weights: Tensor, keeps_originals: bool) -> Tensor:
        """`weights` is (experts, out, in). Each row meets one expert's."""
        return _GroupedMatmul.apply(self, rows, weights, keeps_originals)

    def quantize(self, tensor: Tensor, layouts: int) -> list[Tensor]:
        """TE makes an FP8 operand by rows for one product, and once more by columns for another."""
        share = _SCALE_BYTES.get(self.recipe)
        values = [tensor.to(torch.float8_e4m3fn) for _ in range(layouts)]
        return values + [value.new_empty(int(value.numel() * share)) for value in values if share]

    def quantize_weights(self, weights: Sequence[Tensor], layouts: int) -> list[Tensor]:
        return self.quantize(torch.cat(list(weights)) if len(weights) > 1 else weights[0], layouts)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, *parameters: Any) -> Tensor:
        weights, use = parameters[: len(parameters) // 2], matmul.weight_use
        learns = any(weight.requires_grad for weight in weights)
        kept = matmul.quantize(x, matmul.kept_layouts if learns else 0)
        by_rows = kept if learns and matmul.kept_layouts == 2 else matmul.quantize(x, 1)
        copies = [] if use == "cached" else matmul.quantize_weights(weights, 2 if use == "kept" else 1)
        ctx.save_for_backward(*weights, *kept, *(copies if use == "kept" else ()))
        ctx.matmul, ctx.dtype, ctx.input_shape, ctx.count = matmul, compute_dtype(x), x.shape, len(weights)
        shape = (*x.shape[:-1], sum(map(len, weights)))
        if matmul.skips_product:
            return x.new_empty((), dtype=ctx.dtype).expand(shape)
        return _product(by_rows[0], shape, x.shape[-1], ctx.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, matmul = ctx.saved_tensors, ctx.matmul
        weights, rows = saved[: ctx.count], gradient.shape[-1]
        operands = matmul.quantize(gradient, 2)
        if matmul.weight_use == "requantized":
            operands += matmul.quantize_weights(weights, 2)
        _, needs_x, *needs = ctx.needs_input_grad
        for_x = _product(operands[0], ctx.input_shape, rows, ctx.dtype) if needs_x else None
        for_weights: Sequence[Tensor | None] = [None] * ctx.count
        if any(needs[: ctx.count]):
            joined = _product(operands[0], (rows, ctx.input_shape[-1]), gradient.numel() // rows, ctx.dtype)
            for_weights = joined.split([len(weight) for weight in weights])
        pairs = zip(weights, needs[ctx.count :], strict=True)
        return None, for_x, *for_weights, *(gradient.new_empty(len(weight)) if need else None for weight, need in pairs)


class _GroupedMatmul(torch.autograd.Function):
    """GroupedLinear keeps FP8 copies of its weights in both layouts, also under FSDP2."""

    @staticmethod
    def forward(ctx: Any, matmul: Matmul, rows: Tensor, weights: Tensor, keeps_originals: bool) -> Tensor:
        kept = matmul.quantize(rows, 1 if weights.requires_grad else 0)
        by_rows = matmul.quantize(rows, 1)
        ctx.save_for_backward(*matmul.quantize(weights, 2), *kept, *([weights] if keeps_originals else []))
        ctx.matmul, ctx.dtype = matmul, compute_dtype(rows)
        return _product(by_rows[0], (len(rows), weights.shape[1]), weights.shape[2], ctx.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, operands = ctx.saved_tensors[0], ctx.matmul.quantize(gradient, 2)
        _, outputs, inputs = weights.shape
        _, needs_rows, needs_weights, _ = ctx.needs_input_grad
        for_rows = _product(operands[0], (len(gradient), inputs), outputs, ctx.dtype) if needs_rows else None
        if not needs_weights:
            return None, for_rows, None, None
        _product(operands[0], (outputs, inputs), len(gradient), ctx.dtype)  # The FLOPs of all experts' gradients.
        # It gives a gradient for each expert, which autograd stacks.
        return None, for_rows, weights.new_empty(weights.shape, dtype=ctx.dtype).clone(), None


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Norm.apply(x, weight, bias)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.to(compute_dtype(x))
        ctx.save_for_backward(x, x.new_empty(2, *x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, _ = ctx.saved_tensors
        return gradient * x, *(x.new_empty(x.shape[-1]) if need else None for need in ctx.needs_input_grad[1:])


def activate(hidden: Tensor, width: int) -> Tensor:
    """`width` is half of the input's for a gated activation."""
    return _Activation.apply(hidden, width)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, width: int) -> Tensor:
        ctx.save_for_backward(hidden)
        return hidden[..., :width].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].clone(), None


def recomputing(compute: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """`compute(False, *tensors)`, which keeps only those. Backward runs `compute(True, *tensors)` first."""
    return _Recomputing.apply(compute, *tensors)


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Tensor], *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.compute, ctx.autocast = compute, torch.is_autocast_enabled("cpu")
        return compute(False, *tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True))
        leaves = [tensor.detach().requires_grad_() if need else tensor for tensor, need in pairs]
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, enabled=ctx.autocast):
            output = ctx.compute(True, *leaves)
        wanted = [leaf for leaf, (_, need) in zip(leaves, pairs, strict=True) if need]
        found = iter(torch.autograd.grad(output, wanted, gradient))
        return None, *(next(found) if need else None for _, need in pairs)


def _product(like: Tensor, shape: Sequence[int], depth: int, dtype: torch.dtype) -> Tensor:
    """Counts as an FP8 matmul that sums over `depth`. Its operands are views of `like`, so they take no memory."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    left, right = like.as_strided((rows, depth), (depth, 1)), like.as_strided((depth, columns), (1, depth))
    scale = like.new_empty((), dtype=torch.float32)
    return FP8_MATMUL(left, right, scale, scale, out_dtype=dtype).view(shape)
