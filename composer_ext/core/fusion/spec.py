"""What can be fused in a block, as plain data. Names are relative to the block."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _gated(activation: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return activation(gate) * up


_tanh_gelu = partial(F.gelu, approximate="tanh")

# The activations that every release of TE fuses, by its names for them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _tanh_gelu,
    "qgelu": lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
    "relu": F.relu,
    "srelu": lambda hidden: F.relu(hidden).square(),
    "geglu": partial(_gated, _tanh_gelu),
    "reglu": partial(_gated, F.relu),
    "swiglu": partial(_gated, F.silu),
}
# TE has only the tanh approximation, which is another function.
EXACT_GELUS: tuple[Callable[[Tensor], Tensor], ...] = (F.gelu, partial(_gated, F.gelu))


@dataclass(frozen=True)
class Norm:
    name: str
    kind: Literal["LayerNorm", "RMSNorm"]
    eps: float
    zero_centered: bool
    """It multiplies by 1 + weight."""

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        values = x.float()
        if self.kind == "LayerNorm":
            values = values - values.mean(-1, keepdim=True)
        values = values * (values.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        values = values * (weight.float() + self.zero_centered)
        return (values if bias is None else values + bias).to(x.dtype)


@dataclass(frozen=True)
class FeedForward:
    name: str
    activation: str
    output: str
    """The linear layer after the activation."""
    ends_block: bool
    """Nothing after it in the block is needed for backward."""


@dataclass(frozen=True)
class Fusion:
    norm: Norm | None
    projections: tuple[str, ...]
    """Linear layers that share one input, in the order in which their weights are joined."""
    feed_forward: FeedForward | None = None

    @property
    def layers(self) -> tuple[str, ...]:
        return (*self.projections, self.feed_forward.output) if self.feed_forward else self.projections

    @property
    def modules(self) -> tuple[str, ...]:
        """Every module whose forward the fusion changes or bypasses."""
        return (*(part.name for part in (self.norm, self.feed_forward) if part), *self.layers)

    def bypassed(self, block: nn.Module) -> dict[str, nn.Module]:
        """The modules other than linear layers whose own forward does not run."""
        modules = (
            dict(block.get_submodule(self.feed_forward.name).named_modules(prefix=self.feed_forward.name))
            if self.feed_forward
            else {}
        )
        if self.norm:
            modules[self.norm.name] = block.get_submodule(self.norm.name)
        return {name: module for name, module in modules.items() if name not in self.layers}

    def within(self, usable: Collection[str]) -> "Fusion | None":
        """What is left of it if only these layers run in FP8."""
        if all(name in usable for name in self.layers):
            return self
        projections = tuple(name for name in self.projections if name in usable)
        if projections == self.projections:
            return replace(self, feed_forward=None)
        return Fusion(None, projections) if len(projections) > 1 else None

    def __str__(self) -> str:
        if self.norm and self.feed_forward:
            return f"{self.norm.name} + {self.feed_forward.name}"
        return " + ".join([*([self.norm.name] if self.norm else []), *self.projections])


@dataclass(frozen=True)
class Match:
    fusions: tuple[Fusion, ...] = ()
    reasons: tuple[str, ...] = ()
    """Why something that is usually fused is not."""
