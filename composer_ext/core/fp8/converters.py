"""The kinds of module that hold weight matrices, and what is done with each."""

from collections.abc import Collection
from typing import Any

from torch import nn

from composer_ext.compat.layers import carry_over
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend


def matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own parameters of two or more dimensions."""
    return {name: parameter for name, parameter in module.named_parameters(recurse=False) if parameter.dim() >= 2}


class Converter:
    def matches(self, module: nn.Module) -> bool:
        raise NotImplementedError

    def reason_to_skip(self, module: nn.Module) -> str:
        """Empty for a module that can run in FP8."""
        raise NotImplementedError

    def convert(self, module: nn.Module) -> nn.Module:
        """The module that takes its place. It must hold the very same Parameters, under the same names."""
        raise NotImplementedError

    def leave(self, module: nn.Module) -> None:
        """Keep a module that is skipped out of FP8."""


class NativeLayers(Converter):
    """Layers that the model's author built from the backend's library."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def matches(self, module: nn.Module) -> bool:
        return self._backend.is_native(module)

    def reason_to_skip(self, module: nn.Module) -> str:
        return _misfit(module, self._backend.options.recipe)

    def convert(self, module: nn.Module) -> nn.Module:
        self._backend.adopt(module, in_fp8=True)
        return module

    def leave(self, module: nn.Module) -> None:
        self._backend.adopt(module, in_fp8=False)


class LinearLayers(Converter):
    def __init__(self, backend: Backend, in_blocks: Collection[nn.Module], has_native_layers: bool) -> None:
        self._backend, self._in_blocks, self._has_native_layers = backend, in_blocks, has_native_layers

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def reason_to_skip(self, module: nn.Module) -> str:
        if module not in self._in_blocks:
            return "outside the blocks"
        if self._has_native_layers:
            return "the model has TE layers of its own, and is taken as it is"
        if type(module) is not nn.Linear or "forward" in vars(module) or "weight" not in matrices(module):
            return f"a customised {type(module).__name__}, whose behaviour a swap would lose"
        return _misfit(module, self._backend.options.recipe)

    def convert(self, module: Any) -> nn.Module:
        return carry_over(module, self._backend.convert(module))


class OtherMatrices(Converter):
    """Last in the list, so that no weight matrix of a block goes unnamed."""

    def __init__(self, in_blocks: Collection[nn.Module]) -> None:
        self._in_blocks = in_blocks

    def matches(self, module: nn.Module) -> bool:
        return module in self._in_blocks and bool(matrices(module))

    def reason_to_skip(self, module: nn.Module) -> str:
        if type(module).__name__ == "Conv1D":
            return "Conv1D, which stores its weight transposed"
        return f"{type(module).__name__} holds {', '.join(matrices(module))} itself, and only nn.Linear is converted"


def _misfit(layer: nn.Module, recipe: str) -> str:
    tile = alignment(recipe)
    odd = any(size % tile for weight in layer.parameters() if weight.dim() == 2 for size in weight.shape)
    return f"a width is not a multiple of {tile}" if odd else ""
