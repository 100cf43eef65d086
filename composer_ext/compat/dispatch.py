"""Watch torch's operations as they run. Dispatch modes are documented, but their base class has no public home."""

import re
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "is_attention", "is_matmul", "unmarked_custom_operation", "writes_in_place"]

# The fused kernels behind torch's attention and flash-attn, and the matmuls behind torchao, are private operations.
_ATTENTION = (
    r"aten\._scaled_dot_product_\w+_attention(_for_cpu)?|aten\._flash_attention_forward"
    r"|torch_attn\._varlen_attn|flash_attn\w*\._flash_attn_(varlen_)?forward"
)
_MATMUL = (
    r"aten\.(mm|addmm|bmm|baddbmm|_scaled_mm|_scaled_mm_v2|_grouped_mm|_scaled_grouped_mm|_scaled_grouped_mm_v2)"
    r"|composer_ext\.(scaled_)?grouped_mm"
)


def is_attention(operation: Any) -> bool:
    return re.fullmatch(rf"({_ATTENTION})\.\w+", str(operation)) is not None


def is_matmul(operation: Any) -> bool:
    return re.fullmatch(rf"({_MATMUL})\.\w+", str(operation)) is not None


def unmarked_custom_operation(function: Any) -> Any:
    """The operation behind `function`, if it is a library's and does not declare that it draws random numbers."""
    if isinstance(function, OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    is_custom = isinstance(function, OpOverload) and function.namespace != "aten"
    return function if is_custom and torch.Tag.nondeterministic_seeded not in function.tags else None


def writes_in_place(operation: Any) -> bool:
    """Only an operation's private schema says so."""
    return operation._schema.is_mutable
