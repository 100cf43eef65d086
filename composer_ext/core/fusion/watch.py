"""Show the monitor the tensors that a fused layer casts and never writes out, by computing them beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext.core.autocast import compute_dtype
from composer_ext.core.fp8.backend import Observe, Role, bias_of
from composer_ext.core.fusion.spec import ACTIVATIONS, Fusion


class _InBackward(torch.autograd.Function):
    """Saves its input like any layer, so that under a checkpoint watching keeps no more memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, callback: Callable[[Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.callback = callback
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.callback(*ctx.saved_tensors)
        return gradient, None


class Watch:
    """For one call. `layers` are the modules of `fusion.layers`, and `norm` is the norm's weight and bias."""

    def __init__(self, observe: Observe, fusion: Fusion, layers: Sequence[Any], norm: Sequence[Any]) -> None:
        self._observe, self._fusion, self._layers, self._norm = observe, fusion, layers, norm
        self._projections = layers[: len(fusion.projections)]
        self._dtype = compute_dtype(layers[0].weight)
        self._gradients: list[Tensor] = []

    def forward(self, x: Tensor) -> None:
        """Inputs and weights. Call it before the layer, while the delayed recipe's scales are those that it uses."""
        with torch.no_grad():
            x, weight, hidden = self._first_matmul(x)
            self._tell(self._projections, {"input": x, "weight": weight})
            if hidden is not None:
                self._tell(self._layers[-1:], {"input": self._activate(hidden), "weight": self._layers[-1].weight})

    def with_backward(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`layer(x)`, with its gradients reported. `x` must need one."""
        output = layer(_InBackward.apply(x, self._backward))
        output.register_hook(self._gradients.append)
        return output

    def _backward(self, x: Tensor) -> None:
        gradient = self._gradients.pop()
        if (hidden := self._first_matmul(x)[2]) is not None:
            self._tell(self._layers[-1:], {"gradient": gradient})
            with torch.enable_grad():
                activated = self._activate(hidden.requires_grad_())
            through_last = gradient.to(self._dtype) @ self._layers[-1].weight.to(self._dtype)
            (gradient,) = torch.autograd.grad(activated, hidden, through_last)
        self._tell(self._projections, {"gradient": gradient})

    def _first_matmul(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Its input and weight and, in a feed-forward, its output."""
        x = self._fusion.norm.compute(x, *self._norm) if self._fusion.norm else x
        weight = torch.cat([layer.weight for layer in self._projections])
        if self._fusion.feed_forward is None:
            return x, weight, None
        biases = [bias.to(self._dtype) for bias in map(bias_of, self._projections) if bias is not None]
        return x, weight, F.linear(x.to(self._dtype), weight.to(self._dtype), torch.cat(biases) if biases else None)

    def _activate(self, hidden: Tensor) -> Tensor:
        assert self._fusion.feed_forward is not None
        return ACTIVATIONS[self._fusion.feed_forward.activation](hidden)

    def _tell(self, layers: Sequence[nn.Module], tensors: dict[Role, Tensor]) -> None:
        """Joined layers are cast as one, so each is given the figures of the whole."""
        for layer in layers:
            for role, values in tensors.items():
                self._observe(layer, role, values)
