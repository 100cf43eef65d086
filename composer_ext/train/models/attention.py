"""Causal attention on each kernel, for MPT and for Hugging Face models.

Tensors are [batch, length, heads, width], as a linear layer leaves them, and every kernel reads them in place.
The kernel comes in with the block's arguments, so a recompute and a compiled block run the one that was chosen.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from composer_ext.compat.attention import CPU_TAKES_GROUPS, cudnn_attention
from composer_ext.core.autocast import compute_dtype
from composer_ext.train.models import flash
from composer_ext.train.models.attention_choice import Kernel


class AttentionInputs(NamedTuple):
    """What attention needs to know of a batch, worked out once for all blocks."""

    kernel: Kernel = "sdpa"
    bias: Tensor | None = None  # for plain SDPA: the whole mask, added to the scores or, if boolean, true where seen
    starts: Tensor | None = None  # for flash-attn: where documents start
    window: int = -1  # for flash-attn: how many earlier tokens each token sees
    rotary: Tensor | None = None


def kernel_for(chosen: Kernel, device: torch.device, dtype: torch.dtype, length: int) -> Kernel:
    """The chosen kernel, if it takes such a batch."""
    if chosen == "cudnn" and torch.are_deterministic_algorithms_enabled():
        return "sdpa"
    return chosen if device.type == "cuda" and dtype.itemsize == 2 and length > 1 else "sdpa"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionInputs,
    *,
    dropout: float,
    scale: float,
    cap: float | None,
    slopes: Tensor | None = None,
) -> Tensor:
    """Keys and values may have fewer heads. `slopes` are ALiBi's, for flash-attn: SDPA has them in its bias."""
    # Autocast does not know every kernel, and a norm or a rotation may have left fp32.
    dtype = compute_dtype(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if layout.kernel == "FA2":
        return flash.attend(
            query, key, value, layout.starts, flash.keywords(dropout, scale, layout.window, cap, slopes)
        )
    # A CPU does as a GPU would where it can, because the planner measures a GPU's memory on one.
    as_on_a_gpu = CPU_TAKES_GROUPS and query.device.type == "cpu" and dtype.itemsize == 2
    if layout.kernel == "sdpa" and not (as_on_a_gpu and layout.bias is None and not cap):
        # Of SDPA's fused kernels, those for a mask, fp32 or an older GPU need a key and a value for each head.
        key, value = _repeated(key, query.shape[2]), _repeated(value, query.shape[2])
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if layout.kernel == "cudnn":
        mixed = cudnn_attention(query, key, value, scale)
    elif cap:
        mixed = _capped(query, key, value, layout.bias, dropout, scale, cap)
    else:
        causal, grouped = layout.bias is None, key.shape[1] != query.shape[1]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if layout.kernel in ("FA3", "FA4") else nullcontext():
            mixed = functional.scaled_dot_product_attention(
                query, key, value, layout.bias, dropout, is_causal=causal, scale=scale, enable_gqa=grouped
            )
    return mixed.transpose(1, 2)


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[2] == heads:
        return x
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def _capped(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scale: float, cap: float
) -> Tensor:
    scores = cap * torch.tanh(query @ key.mT * (scale / cap))
    if bias is None:
        bias = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    # Not -inf, which would give NaN for padding that sees nothing.
    scores = scores.where(bias, torch.finfo(scores.dtype).min) if bias.dtype == torch.bool else scores + bias
    return functional.dropout(scores.softmax(-1), dropout).to(value.dtype) @ value
