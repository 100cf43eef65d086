"""Multiply each group of rows by its expert's matrix. This class does so without FP8, and backends extend it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat.grouped_mm import grouped_mm, stack
from composer_ext.core.grouped.groups import Groups

# (left, right, ends) to what `grouped_mm` gives for them.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


class GroupedMatmul:
    recipe = ""
    """How FP8 values are scaled, which may differ from the dense layers' recipe. Empty without FP8."""
    tile = 16
    """What each group's number of rows must be a multiple of."""
    traceable = True
    """Whether torch.compile can see into it."""
    gradient_format = torch.float8_e4m3fn

    @property
    def is_fp8(self) -> bool:
        return bool(self.recipe)

    def __call__(self, module: nn.Module, rows: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
        """`weights` is one (experts, out, in) tensor, or matrices that give one when joined along their rows."""
        return multiply(_plain_product, rows, weights, groups)

    def check_kernels(self, device: torch.device) -> None:
        """Before training: warn or stop if this device can't run it as it should."""


def multiply(product: Product, rows: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
    """A grouped matmul that does its three products, of forward and backward, by `product`."""
    return _Multiply.apply(product, rows, groups.ends, *weights)


def stacked(weights: Sequence[Tensor], groups: Groups) -> Tensor:
    """As one (experts, out, in) tensor, through which gradients flow."""
    return weights[0] if weights[0].dim() == 3 else _by_expert(torch.stack(list(weights)), groups.ends)


class _Multiply(torch.autograd.Function):
    """Saves the parameters themselves. A stacked or cast copy would stay whole on every rank of a sharded run."""

    @staticmethod
    def forward(ctx: Any, product: Product, rows: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        ctx.product = product
        # Frozen experts need no input for backward. The compiler finds that out by itself.
        learns = torch.compiler.is_compiling() or any(ctx.needs_input_grad[3:])
        ctx.save_for_backward(rows if learns else None, ends, *weights)
        return product(rows, _operand(weights, ends, rows), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, ends, *weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_rows = None
        if ctx.needs_input_grad[1]:
            for_rows = ctx.product(gradient, _operand(weights, ends, gradient).mT, ends)
        if not any(ctx.needs_input_grad[3:]):
            return None, for_rows, None, *[None] * len(weights)
        for_weights = ctx.product(gradient.T, rows.T, ends).to(weights[0].dtype)
        return None, for_rows, None, *for_weights.view(len(weights), *weights[0].shape).unbind()


def _operand(weights: Sequence[Tensor], ends: Tensor, other: Tensor) -> Tensor:
    whole = weights[0] if weights[0].dim() == 3 else _by_expert(stack(list(weights), other), ends)
    return whole.to(other.dtype)


def _by_expert(matrices: Tensor, ends: Tensor) -> Tensor:
    return matrices.view(len(ends), -1, matrices.shape[-1])


def _plain_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(left, right, ends)
