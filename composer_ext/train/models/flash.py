"""Document boundaries for variable-length kernels, and the calls to flash-attn 2, which is imported only if chosen."""

from typing import Any

import torch
from torch import Tensor

_FEWEST_DOCUMENTS = 32


def document_starts(documents: Tensor) -> Tensor:
    """Where each document starts in the flattened batch, and where the last ends. Waits for the device once."""
    starts = torch.ones_like(documents, dtype=torch.bool)
    starts[:, 1:] = documents[:, 1:] != documents[:, :-1]
    offsets = starts.flatten().nonzero().flatten().int()
    # Empty documents fill the count up to a power of two, so that compiled blocks meet only a few shapes.
    count = max(_FEWEST_DOCUMENTS, 1 << (len(offsets) - 1).bit_length())
    return torch.nn.functional.pad(offsets, (0, count + 1 - len(offsets)), value=documents.numel())


def keywords(dropout: float, scale: float, window: int, cap: float | None, slopes: Tensor | None) -> dict[str, Any]:
    return {
        "dropout_p": dropout,
        "softmax_scale": scale,
        "causal": True,
        "window_size": (window, 0 if window >= 0 else -1),
        "softcap": cap or 0.0,
        "alibi_slopes": slopes,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def attend(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, options: dict[str, Any]) -> Tensor:
    """On [batch, length, heads, width]. Keys and values may have fewer heads."""
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    if starts is None:
        return flash_attn_func(query, key, value, **options)
    # The two lengths only size the launch, so the row's length will do and spares reading the true maximum.
    length = query.shape[1]
    packed = (query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1))
    return flash_attn_varlen_func(*packed, starts, starts, length, length, **options).reshape(query.shape)


def attend_packed(qkv: Tensor, starts: Tensor | None, options: dict[str, Any]) -> Tensor:
    """On [batch, length, 3, heads, width]. Backward writes the three gradients into one tensor, with no copy."""
    from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

    if starts is None:
        return flash_attn_qkvpacked_func(qkv, **options)
    mixed = flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), starts, qkv.shape[1], **options)
    return mixed.unflatten(0, qkv.shape[:2])
