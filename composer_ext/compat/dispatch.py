"""Watch torch's operations as they run. Dispatch modes are documented, but their base class has no public home."""

import re
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "is_attention", "is_matmul", "writes_in_place"]

# The fused kernels behind torch's attention and flash-attn, and the matmuls behind torchao, are private operations.
_ATTENTION = (
    r"aten\._scaled_dot_product_\w+_attention(_for_cpu)?|torch_attn\._varlen_attn"
    r"|flash_attn\w*\._flash_attn_(varlen_)?forward"
)
_MATMUL = r"aten\.(mm|addmm|bmm|baddbmm|_scaled_mm|_scaled_mm_v2|_grouped_mm|_scaled_grouped_mm|_scaled_grouped_mm_v2)"


def is_attention(operation: Any) -> bool:
    return re.fullmatch(rf"({_ATTENTION})\.\w+", str(operation)) is not None


def is_matmul(operation: Any) -> bool:
    return re.fullmatch(rf"({_MATMUL})\.\w+", str(operation)) is not None


def writes_in_place(operation: Any) -> bool:
    """Only an operation's private schema says so."""
    return operation._schema.is_mutable
