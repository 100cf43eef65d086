"""ALiBi, rotary positions and attention masks.

They are computed for each batch, not kept as buffers, so a model built on `meta` has nothing to restore, and FSDP
nothing to round.
"""

import math
from typing import Any

import torch
from torch import Tensor

from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.config.mpt_parts import HFRopeConfig
from composer_ext.train.models.attention import visible_keys


def alibi_slopes(heads: int, bias_max: float, device: torch.device) -> Tensor:
    """A geometric series for the next power of two. Fewer heads take its even terms first, then its odd ones."""
    series = 1 << (heads - 1).bit_length()
    terms = torch.arange(1, heads + 1, device=device, dtype=torch.float32)
    if series != heads:
        terms = torch.where(2 * terms <= series, 2 * terms, 2 * terms - series - 1)
    return torch.exp2(terms * (-bias_max / series))


def attention_bias(
    config: MPTConfig,
    rows: Tensor,
    documents: Tensor | None,
    real: Tensor | None,
    dtype: torch.dtype,
    split: SequenceSplit,
) -> Tensor:
    """What to add to the scores of whole `rows`, broadcast to [batch, this rank's heads, query, key]."""
    attention, length, device = config.attn_config, rows.shape[1], rows.device
    visible = visible_keys(length, device, documents, attention.sliding_window_size)
    if real is not None:
        visible = visible & real[:, None, None, :]
        # Padding with nothing to see attends to itself: a softmax over nothing is NaN.
        visible = visible | (torch.eye(length, dtype=torch.bool, device=device) & ~visible.any(-1, keepdim=True))
    bias = torch.zeros((), dtype=dtype, device=device)
    if attention.alibi:
        index = torch.arange(length, device=device)
        slopes = alibi_slopes(config.n_heads, attention.alibi_bias_max, device)
        # By distance, not by key position, so that 16 bits resolve the nearby tokens, which matter most.
        bias = (split.share(slopes, 0)[:, None, None] * (index - index[:, None])).to(dtype)
    return torch.where(visible, bias, -math.inf)


def rotary_tables(config: MPTConfig, positions: Tensor) -> Tensor:
    """Cosines and sines for queries, then keys: [2, 2, batch or 1, length, 1, head width / 2]."""
    attention, width = config.attn_config, config.head_width
    pairs = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    speeds = _stretched(1 / attention.rope_theta ** (pairs / width), attention.rope_hf_config)
    angles = positions[..., None, None] * speeds
    table = torch.stack((angles.cos(), angles.sin()))
    if attention.rope_dail_config.type != "xpos":
        return table.expand(2, *table.shape)
    # xPos (Sun et al., 2022): queries shrink with position and keys grow, so a score shrinks with distance.
    power = (positions[..., None, None] - positions.shape[-1] // 2) / attention.rope_dail_config.xpos_scale_base
    damping = ((pairs / width + 0.4) / 1.4) ** power
    return torch.stack((table * damping, table / damping))


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn each pair (i, i + width / 2) of x, [batch, length, heads, width], by its position's angle."""
    cos, sin = table.to(x.dtype).unbind()
    if not torch.compiler.is_compiling():
        return _Rotate.apply(x, cos, sin)
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


class _Rotate(torch.autograd.Function):
    """In three kernels each way. The plain formula, unless it is compiled, takes seven and twice the bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(gradient, cos, sin, -1), None, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    halves = x.unflatten(-1, (2, -1))
    turned = halves * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-direction)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin, value=direction)
    return turned.flatten(-2)


def _stretched(speeds: Tensor, scaling: HFRopeConfig) -> Tensor:
    if scaling.type == "linear":
        return speeds / scaling.factor
    low, high, length = scaling.low_freq_factor, scaling.high_freq_factor, scaling.original_max_position_embeddings
    if low and high and length:  # llama3
        turns = speeds * length / (2 * math.pi)
        return torch.lerp(speeds / scaling.factor, speeds, ((turns - low) / (high - low)).clamp(0, 1))
    return speeds
