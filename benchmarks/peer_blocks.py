"""The blocks that a user could build instead of ours. The counts and the GPU report both use these."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    """MPT has LayerNorm, biases and GELU. Llama has RMSNorm, no biases, SwiGLU and rotary positions."""

    llama: bool
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    batch: int
    length: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]


SHAPES = {
    "mpt-3b": Shape(llama=False, width=2560, heads=20, kv_heads=20, ffn_width=10240, batch=8, length=2048),
    "llama3-8b": Shape(llama=True, width=4096, heads=32, kv_heads=8, ffn_width=14336, batch=1, length=8192),
}
_TE_RECIPES = {
    "tensorwise": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention, from [batch, length, heads, head width] to [batch, length, width]."""
    grouped = key.shape[2] != query.shape[2]
    heads_first = (part.transpose(1, 2) for part in (query, key, value))
    mixed = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


def rotary_angles(shape: Shape) -> Tensor:
    """[length, head width / 2], in fp32."""
    frequencies = 500_000 ** -(torch.arange(0, shape.head_width, 2) / shape.head_width)
    return torch.outer(torch.arange(shape.length).float(), frequencies)


class TEBlock(nn.Module):
    """Transformer Engine's fused layers and its fused rotary kernel, around torch's attention."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: str) -> None:
        import transformer_engine.pytorch as te

        super().__init__()
        self.shape = shape
        common = {"bias": not shape.llama, "params_dtype": dtype, "device": device}
        norm = "RMSNorm" if shape.llama else "LayerNorm"
        activation = "swiglu" if shape.llama else "gelu"
        self.qkv = te.LayerNormLinear(shape.width, sum(shape.qkv_widths), normalization=norm, **common)
        self.out = te.Linear(shape.width, shape.width, **common)
        self.ffn = te.LayerNormMLP(shape.width, shape.ffn_width, normalization=norm, activation=activation, **common)
        self.angles = rotary_angles(shape).repeat(1, 2)[:, None, None].to(device)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).split(self.shape.qkv_widths, -1)
        query, key, value = (part.unflatten(-1, (-1, self.shape.head_width)) for part in parts)
        if self.shape.llama:
            from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

            query, key = (apply_rotary_pos_emb(part, self.angles, "bshd", fused=True) for part in (query, key))
        x = x + self.out(attend(query, key, value))
        return x + self.ffn(x)


def te_autocast(recipe: str) -> Callable[[], AbstractContextManager[Any]]:
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    settings = {"amax_history_len": 16} if recipe == "delayed" else {}  # Composer's default.
    return partial(te.autocast, recipe=getattr(recipes, _TE_RECIPES[recipe])(**settings))


def te_checkpointed(block: nn.Module) -> nn.Module:
    import transformer_engine.pytorch as te

    return checkpoint_wrapper(block, checkpoint_fn=te.checkpoint, use_reentrant=False)


class PlainBlock(nn.Module):
    """Plain torch, for the compiler to fuse. Llama has a layer for each of q, k and v, as in torchtitan."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.shape = shape
        linear = partial(nn.Linear, bias=not shape.llama, dtype=dtype, device=device)
        norm = partial(nn.RMSNorm if shape.llama else nn.LayerNorm, shape.width, 1e-5, dtype=dtype, device=device)
        self.norm_1, self.norm_2 = norm(), norm()
        widths = shape.qkv_widths if shape.llama else [sum(shape.qkv_widths)]
        self.qkv = nn.ModuleList(linear(shape.width, width) for width in widths)
        self.out = linear(shape.width, shape.width)
        self.gate = linear(shape.width, shape.ffn_width) if shape.llama else None
        self.up, self.down = linear(shape.width, shape.ffn_width), linear(shape.ffn_width, shape.width)
        angles = rotary_angles(shape)[:, None].to(device)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm_1(x)
        parts = [layer(normed) for layer in self.qkv]
        if not self.shape.llama:
            parts = parts[0].split(self.shape.qkv_widths, -1)
        query, key, value = (part.unflatten(-1, (-1, self.shape.head_width)) for part in parts)
        if self.shape.llama:
            query, key = self._rotated(query), self._rotated(key)
        x = x + self.out(attend(query, key, value))
        normed = self.norm_2(x)
        if self.gate is None:
            return x + self.down(functional.gelu(self.up(normed), approximate="tanh"))
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))

    def _rotated(self, x: Tensor) -> Tensor:
        # torchtitan multiplies complex numbers, which inductor can't fuse. Real ones favour the peer.
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1).to(x.dtype)


def as_torchtitan_builds(block: nn.Module, recipe: str, checkpointed: bool, rehearsal: bool = False) -> nn.Module:
    """Convert with torchao, wrap in torch's checkpoint, and compile into one graph, in that order.

    A `rehearsal` runs on a CPU: it emulates FP8, and generates no code.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(block, config=replace(Float8LinearConfig.from_recipe_name(recipe), emulate=rehearsal))
    if checkpointed:
        block = checkpoint_wrapper(block, preserve_rng_state=False)
    return torch.compile(block, fullgraph=True, dynamic=False, backend="aot_eager" if rehearsal else "inductor")
