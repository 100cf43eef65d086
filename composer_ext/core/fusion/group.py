"""The modules of one fusion in one block, and how they run as one layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat.fusion import call_hooks, in_backward
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend, Recompute
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.fusion.deferred import Deferred
from composer_ext.core.fusion.settings import changed_setting, settings_of
from composer_ext.core.fusion.spec import Fusion
from composer_ext.core.fusion.tail import Tail
from composer_ext.core.fusion.watch import Watch

# Their hooks pass a module's input on without reading it.
_HARMLESS_HOOKS = ("torch.distributed.", "composer_ext.", "transformers.")


class Group:
    def __init__(self, block: nn.Module, fusion: Fusion, backend: Backend, in_fp8: bool) -> None:
        self.block, self.fusion, self._backend, self._in_fp8 = block, fusion, backend, in_fp8
        self.layers: list[Any] = [block.get_submodule(name) for name in fusion.layers]
        self.projections = self.layers[: len(fusion.projections)]
        self.norm: Any = block.get_submodule(fusion.norm.name) if fusion.norm else None
        self.parent = block.get_submodule(fusion.projections[0].rpartition(".")[0])
        self.kernel = backend.fused_layer(fusion, self.layers, in_fp8)
        self.unfused_because = ""
        bypassed = fusion.bypassed(block)
        self._settings = {name: (module, settings_of(module)) for name, module in bypassed.items()}
        # A feed-forward itself is still called, and so may be wrapped or have hooks.
        inner = {name: module for name, module in bypassed.items() if module is not self.parent}
        self._absorbed = inner | dict(zip(fusion.layers, self.layers, strict=True))
        on_the_way = _ancestors(fusion.projections[0]) if fusion.norm else ()
        self._receivers = {name: block.get_submodule(name) for name in on_the_way}
        self._forwards: dict[str, Any] = {}
        # The input of the joined projections, and the outputs that their layers have yet to return.
        self._shared_input: Tensor | None = None
        self._outputs: dict[nn.Module, Tensor] = {}

    def note_forwards(self) -> None:
        """From now on, another `forward` on an absorbed module is an obstacle."""
        self._forwards = {name: vars(module).get("forward") for name, module in self._absorbed.items()}

    def obstacles(self) -> Iterator[str]:
        """What has been done to the modules since, that a fused layer would bypass or break."""
        for name, module in self._absorbed.items():
            if self.block.get_submodule(name) is not module:
                yield f"{name} has been replaced or wrapped"
            elif call_hooks(module):
                yield f"{name} has a hook, or is an FSDP unit"
            elif vars(module).get("forward") is not self._forwards[name]:
                yield f"{name} has been given another forward"
        for name, (module, settings) in self._settings.items():
            if key := changed_setting(module, settings):
                yield f"{name}.{key} has changed"
        for name, module in self._receivers.items():
            owners = (getattr(getattr(hook, "func", hook), "__module__", "") for hook in call_hooks(module))
            if not all(str(owner).startswith(_HARMLESS_HOOKS) for owner in owners):
                yield f"{name} has a hook"

    def forget_outputs(self) -> None:
        self._shared_input, self._outputs = None, {}

    def has_output(self, layer: nn.Module, x: Tensor | Deferred) -> bool:
        return layer in self._outputs and _values(x) is self._shared_input

    def project(self, layer: nn.Module, x: Tensor | Deferred, checkpointed: bool) -> Tensor:
        """The first of the projections to be called computes them all."""
        if not self.has_output(layer, x):
            parts = [self.run(x, checkpointed)]
            if len(self.projections) > 1:
                parts = list(parts[0].split([projection.out_features for projection in self.projections], -1))
            self._shared_input, self._outputs = _values(x), dict(zip(self.projections, parts, strict=True))
        output = self._outputs.pop(layer)
        if not self._outputs:
            self.forget_outputs()
        return output

    def run(self, given: Tensor | Deferred, checkpointed: bool, tail: Tail | None = None) -> Tensor:
        x, norm = (given.x, (given.weight, given.bias)) if isinstance(given, Deferred) else (given, ())
        observe = self._backend.observe if self._in_fp8 else None
        watch = Watch(observe, self.fusion, self.layers, norm) if observe else None
        if watch and not in_backward():
            watch.forward(x)
        weights = (tensor for layer in self.layers for tensor in (layer.weight, layer.bias))
        learns = any(tensor is not None and tensor.requires_grad for tensor in (x, *norm, *weights))
        if not (learns and torch.is_grad_enabled()):
            with torch.no_grad():
                return self._padded(partial(self.kernel.run, norm=norm, recompute="none"), x)
        # TE's LayerNormMLP too needs this: it fails on an RMSNorm that has no gradient to give.
        if not x.requires_grad and (watch or self.fusion.feed_forward):
            x = x.detach().requires_grad_()
        recompute: Recompute = "itself" if tail else "region" if checkpointed else "none"
        layer = partial(self.kernel.run, norm=norm, recompute=recompute)
        padded = partial(self._padded, partial(tail.run_layer, layer) if tail else layer)
        return watch.with_backward(padded, x) if watch else padded(x)

    def _padded(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return call_padded(layer, x, alignment(self._backend.options.recipe))


def _values(x: Tensor | Deferred) -> Tensor:
    return x.x if isinstance(x, Deferred) else x


def _ancestors(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
