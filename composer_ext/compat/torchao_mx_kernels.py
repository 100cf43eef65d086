"""torchao's MXFP8 matmul for Blackwell. It is under `prototype`, and only release 0.18 and later have it here.

torchao's own layer always casts with kernels of its own, which can't be traced without the GPU. So we call the
function beneath that layer.
"""

import torch
from torch import Tensor
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats.config import MXFP8Dim0CastKernelChoice as RowCast
from torchao.prototype.mx_formats.config import MXFP8Dim1CastKernelChoice as ColumnCast
from torchao.quantization.quantize_.common import KernelPreference

from composer_ext.compat.torchao_mx import BLOCK, ELEMENT, ROUND_UP

# torchao declares this operation only on a Blackwell GPU, and its compiled extension may have failed to load.
HAS_CAST_KERNELS = hasattr(torch.ops.torchao, "mxfp8_quantize") and torch._C._dispatch_has_kernel_for_dispatch_key(
    "torchao::mxfp8_quantize", "CUDA"
)


def mx_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, with the three matmuls of forward and backward in MXFP8. The kernels take and give only bf16."""
    own_kernels = HAS_CAST_KERNELS and x.is_cuda
    casts = (RowCast.TRITON, ColumnCast.CUDA) if own_kernels else (RowCast.TORCH, ColumnCast.TORCH)
    formats = ELEMENT, ELEMENT, ELEMENT  # Of the input, the weight and the gradient.
    operands = x.bfloat16().contiguous(), weight.bfloat16().contiguous()
    weight_gradient_in_bf16 = False
    return mx_mm.apply(*operands, *formats, BLOCK, KernelPreference.AUTO, *casts, ROUND_UP, weight_gradient_in_bf16)
