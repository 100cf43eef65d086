"""Experts in FP8 on torch's grouped kernels, or with the same casts and an ordinary matmul on any device.

The kernels take only E4M3 with a scale for each row, or MXFP8. So the tensorwise recipe runs its experts rowwise.
torchao's own grouped layer casts with Triton kernels that can't be traced or emulated without the GPU. These casts are
plain operations, which the compiler fuses with their neighbours.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from composer_ext.compat.grouped_mm import grouped_mm, has_rowwise_kernel, scaled_grouped_mm
from composer_ext.core.fp8.backend import Switch
from composer_ext.core.grouped.groups import Groups
from composer_ext.core.grouped.matmul import GroupedMatmul, Product, multiply
from composer_ext.errors import ComposerExtError, first_line, warn

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# torchao's floor, which gives a row of zeros a finite scale.
_LEAST_AMAX = 1e-12
# The kernels round their result to bf16, and accumulate in less than fp32.
_TOLERANCE = 0.02


class TorchaoGroupedMatmul(GroupedMatmul):
    def __init__(self, switch: Switch, recipe: str, tile: int, emulated: Product, kernel: Product | None) -> None:
        self.switch, self.recipe, self.tile = switch, recipe, tile
        self.emulated, self.product = emulated, kernel or emulated

    def __call__(self, module: nn.Module, rows: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
        if not (module.training and self.switch.on):
            return super().__call__(module, rows, weights, groups)
        if not torch.compiler.is_compiling():
            self.switch.reached = True
        return multiply(self.product, rows, weights, groups)

    def check_kernels(self, device: torch.device) -> None:
        """These kernels are young, so their three products are compared with the emulation's."""
        if self.product is self.emulated or device.type != "cuda":
            return
        if self.recipe == "rowwise" and not has_rowwise_kernel(device, 1):
            warn(
                "torch has a grouped FP8 kernel with row scales only for Hopper, so here the experts run one by one. "
                "`fp8.backend: te` may be faster, and on Blackwell so is `fp8.recipe: mxfp8`.",
                id="experts-one-by-one",
            )
        if difference := self.difference(device):
            raise ComposerExtError(
                f"torch {torch.__version__} can't run the experts in FP8 on this GPU.",
                f"Its grouped kernel {difference}.",
                "Set `fp8.backend: te`, or keep them in bf16 with `fp8.exclude: [experts]`.",
                id="grouped-kernel",
            )

    def difference(self, device: torch.device) -> str:
        """How the kernel differs from the emulation, if it does."""
        generator = torch.Generator().manual_seed(0)

        def sample(*shape: int) -> Tensor:
            # Rows and columns differ in size, so that a scale in the wrong place shows.
            sizes = [torch.rand(size, generator=generator).mul(4).exp2() for size in ((*shape[:-1], 1), shape[-1:])]
            return (torch.randn(shape, generator=generator) * sizes[0] * sizes[1]).to(device, torch.bfloat16)

        ends = torch.tensor([1, 3, 4], dtype=torch.int32, device=device) * self.tile
        rows, weights, gradient = sample(4 * self.tile, 256), sample(3, 160, 256), sample(4 * self.tile, 160)
        for left, right in ((rows, weights), (gradient, weights.mT), (gradient.T, rows.T)):
            try:
                actual = self.product(left, right, ends).float()
            except (RuntimeError, ValueError) as error:
                return f"fails ({first_line(error)})"
            expected = self.emulated(left, right, ends).float()
            if not (gap := float((actual - expected).norm() / expected.norm())) <= _TOLERANCE:
                return f"differs from a plain matmul of the same values by {gap:.0%}"
        return ""


def rowwise_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    (left_values, left_scales), (right_values, right_scales) = _cast(left), _cast(right)
    return scaled_grouped_mm(left_values, right_values, left_scales, right_scales, ends).to(left.dtype)


def emulated_rowwise_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(_rounded(left), _rounded(right), ends)


def _cast(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, and for each row the power of two that they are to be multiplied by, as in torchao's recipe.

    For a weight's gradient a row runs through all the groups, as it runs through all the tokens in a dense layer.
    """
    amax = matrix.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_AMAX)
    scales = (amax / _LARGEST).log2().ceil().exp2()
    values = (matrix.float() / scales).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return values.contiguous(), scales.squeeze(-1)


def _rounded(matrix: Tensor) -> Tensor:
    values, scales = _cast(matrix)
    return (values.float() * scales.unsqueeze(-1)).to(matrix.dtype)
