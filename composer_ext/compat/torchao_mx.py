"""torchao's cast to MXFP8. It is under `prototype`, but is called alike from release 0.11 on."""

import torch
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

ELEMENT, BLOCK = torch.float8_e4m3fn, 32
# Scales are rounded up, as in cuBLAS and TE. Rounded down, which is the cast's default, they clip the largest values.
ROUND_UP = ScaleCalculationMode.RCEIL
_EXPONENT_BIAS = 127


def cast_to_mx(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The elements, and a biased exponent for each block along the last axis."""
    # Given bf16, torchao 0.11 would also work out the scale in bf16, and at times round it down.
    exponents, elements = to_mx(matrix.float().contiguous(), ELEMENT, BLOCK, ROUND_UP)
    return elements.reshape(matrix.shape), exponents.view(torch.uint8).reshape(*matrix.shape[:-1], -1)


def rounded_to_mx(matrix: Tensor) -> Tensor:
    """The values that MXFP8 holds for `matrix`, in blocks along its rows. bf16 holds them exactly."""
    elements, exponents = cast_to_mx(matrix)
    scales = torch.exp2(exponents.float() - _EXPONENT_BIAS)
    return (elements.float().reshape(-1, BLOCK) * scales.reshape(-1, 1)).reshape(matrix.shape).to(matrix.dtype)
