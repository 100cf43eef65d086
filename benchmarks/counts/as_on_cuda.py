"""Make torch's dispatcher treat CPU tensors as it treats CUDA ones, where that changes the count."""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.counts.ledger import LEDGER

# CUDA's autocast widens these to fp32, and the CPU's does not. Older releases leave rms_norm alone.
_WIDENED = ("layer_norm", "rms_norm", "softmax.int", "pow.Tensor_Scalar", "rsqrt", "exp", "sum.dim_IntList")


def _widened(operation: Any, *args: Any, **kwargs: Any) -> Tensor:
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)):
        return operation(*tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args), **kwargs)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """One kernel each way, whatever the mask and the heads. The CPU's would fall back on plain matmuls for some."""
    if LEDGER.is_paused:
        on_the_cpu = torch.ops.aten.scaled_dot_product_attention.default.decompose
        return on_the_cpu(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


@cache
def dispatch_as_on_cuda() -> torch.library.Library:
    """This holds for the rest of the process: the cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    for name in _WIDENED:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):
            packet, _, overload = name.partition(".")
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(_widened, operation), "AutocastCPU")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is overridden.
        library.impl("scaled_dot_product_attention", fused_attention, "AutogradCPU")
    return library
