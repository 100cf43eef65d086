"""The mxfp8 recipe's matmul: torchao's kernels, or their arithmetic on any device."""

from collections.abc import Callable
from typing import Any

import torch
import torchao
from torch import Tensor

from composer_ext.compat.torchao_mx import rounded_to_mx
from composer_ext.errors import ComposerExtError, warn

# (input, weight) to `input @ weight.T`.
Matmul = Callable[[Tensor, Tensor], Tensor]


def kernel_matmul() -> Matmul:
    try:
        from composer_ext.compat.torchao_mx_kernels import HAS_CAST_KERNELS, mx_matmul
    except ImportError as error:
        raise ComposerExtError(
            f"torchao {torchao.__version__} can't run the mxfp8 recipe on a GPU.",
            f"That takes the MXFP8 layer of torchao 0.18, which needs torch 2.11 or later ({error}).",
            "Set `fp8.backend: te`, or `fp8.recipe: rowwise`. Or run `python scripts/install.py` in a new "
            "environment, which installs the newest torch and torchao.",
            id="recipe-unavailable",
        ) from error
    if torch.cuda.is_available() and not HAS_CAST_KERNELS:
        warn(
            "torchao's own MXFP8 casts are missing here, so slower ones from torch.compile stand in. "
            "They need a Blackwell GPU, CUDA 12.8 or later, and a torchao whose extension loads beside this torch.",
            id="mx-casts-missing",
        )
    return mx_matmul


def emulated_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """torchao 0.11's own emulation rounds scales down. This one gives the kernels' arithmetic on every release."""
    return _Emulated.apply(x.reshape(-1, x.shape[-1]), weight.to(x.dtype)).reshape(*x.shape[:-1], -1)


class _Emulated(torch.autograd.Function):
    """Each of the three matmuls has its operands cast afresh, in blocks along the axis that it sums over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            _product(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            _product(gradient.T, x.T) if ctx.needs_input_grad[1] else None,
        )


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(rounded_to_mx(left), rounded_to_mx(right).T)
