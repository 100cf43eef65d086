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

from composer_ext.compat.attention import CPU_TAKES_GROUPS, cudnn_attention, is_fake, varlen_attention
from composer_ext.core.autocast import compute_dtype
from composer_ext.parallel.sequence_split import SequenceSplit, repeat_heads
from composer_ext.train.models import flash
from composer_ext.train.models.attention_choice import Choice, Kernel


class AttentionInputs(NamedTuple):
    """What attention needs to know of a batch, worked out once for all blocks."""

    kernel: Kernel = "sdpa"
    bias: Tensor | None = None  # for plain SDPA: the whole mask, added to the scores or, if boolean, true where seen
    starts: Tensor | None = None  # for the FlashAttention kernels: where documents start
    window: int = -1  # for those too: how many earlier tokens each token sees
    rotary: Tensor | None = None
    split: SequenceSplit | None = None

    def on_rank(self, split: SequenceSplit, rotary: Tensor | None = None) -> "AttentionInputs":
        # Not `_replace`, which torch 2.7 can't compile.
        return AttentionInputs(self.kernel, self.bias, self.starts, self.window, rotary, split)


def kernel_for(chosen: Kernel, device: torch.device, dtype: torch.dtype, length: int) -> Kernel:
    """The chosen kernel, if it takes such a batch."""
    if chosen == "cudnn" and torch.are_deterministic_algorithms_enabled():
        return "sdpa"
    return chosen if device.type == "cuda" and dtype.itemsize == 2 and length > 1 else "sdpa"


def without_mask(
    choice: Choice, rows: Tensor, dtype: torch.dtype, documents: Tensor | None, window: int, alibi: bool = False
) -> AttentionInputs | None:
    """The inputs for whole `rows`, [batch, length], with no padding to hide. None where a dense mask is needed."""
    samples, length = rows.shape
    kernel = kernel_for(choice.kernel, rows.device, dtype, length)
    window = window if window < length - 1 else -1
    if documents is None and window < 0 and not alibi:
        return AttentionInputs("grouped_sdpa" if kernel == "varlen" else kernel)
    if kernel == "sdpa":
        # The planner traces on a CPU. Plain causal attention holds the same tensors as the GPU's kernel would.
        return AttentionInputs() if is_fake(rows) and dtype.itemsize == 2 and choice.fused_on_gpu else None
    if documents is not None:
        return AttentionInputs(kernel, starts=flash.document_starts(documents), window=window)
    if kernel == "FA2":
        return AttentionInputs(kernel, window=window)
    row_starts = torch.arange(0, samples * length + 1, length, dtype=torch.int32, device=rows.device)
    return AttentionInputs(kernel, starts=row_starts, window=window)


def visible_keys(length: int, device: torch.device, documents: Tensor | None, window: int) -> Tensor:
    """The dense mask, [batch or 1, 1, query, key]."""
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    if window >= 0:
        visible = visible.triu(-window)
    return visible[None, None] if documents is None else visible & same_document(documents)


def same_document(documents: Tensor) -> Tensor:
    return documents[:, None, :, None] == documents[:, None, None, :]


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
    split = SequenceSplit() if layout.split is None else layout.split
    query, key, value = split.gather_tokens(query.to(dtype), key.to(dtype), value.to(dtype))
    if slopes is not None:
        slopes = split.share(slopes, 0)
    return split.gather_heads(_run_kernel(query, key, value, layout, dropout, scale, cap, slopes))


def _run_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionInputs,
    dropout: float,
    scale: float,
    cap: float | None,
    slopes: Tensor | None,
) -> Tensor:
    if layout.kernel == "FA2":
        return flash.attend(
            query, key, value, layout.starts, flash.keywords(dropout, scale, layout.window, cap, slopes)
        )
    if layout.starts is not None:
        return varlen_attention(query, key, value, layout.starts, layout.window, dropout, scale)
    # A CPU does as a GPU would where it can, because the planner measures a GPU's memory on one.
    as_on_a_gpu = CPU_TAKES_GROUPS and query.device.type == "cpu" and query.itemsize == 2
    if layout.kernel == "sdpa" and not (as_on_a_gpu and layout.bias is None and not cap):
        # Of SDPA's fused kernels, those for a mask, fp32 or an older GPU need a key and a value for each head.
        key, value = (repeat_heads(part, query.shape[2] // part.shape[2]) for part in (key, value))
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


def _capped(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scale: float, cap: float
) -> Tensor:
    scores = cap * torch.tanh(query @ key.mT * (scale / cap))
    if bias is None:
        bias = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    # Not -inf, which would give NaN for padding that sees nothing.
    scores = scores.where(bias, torch.finfo(scores.dtype).min) if bias.dtype == torch.bool else scores + bias
    return functional.dropout(scores.softmax(-1), dropout).to(value.dtype) @ value
