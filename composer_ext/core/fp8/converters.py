"""The kinds of module that hold weight matrices, and what is done with each."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from composer_ext.compat.layers import carry_over
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.grouped.layer import GroupedExperts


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


class Experts(Converter):
    """All of a layer's experts, where they run through grouped matmuls."""

    def __init__(self, backend: Backend, grouped: Mapping[nn.Module, GroupedExperts]) -> None:
        self._backend, self._grouped = backend, grouped

    def matches(self, module: nn.Module) -> bool:
        return module in self._grouped

    def reason_to_skip(self, module: nn.Module) -> str:
        if not self._backend.grouped_matmul().is_fp8:
            return f"{self._backend.library} has no grouped FP8 matmul that we can use"
        stacks = [weight for weight in module.parameters() if weight.dim() == 3]
        return _misfit(stacks or module.parameters(), self._backend.options.recipe)

    def convert(self, module: nn.Module) -> nn.Module:
        self._grouped[module].matmul = self._backend.grouped_matmul()
        return module


class NativeLayers(Converter):
    """Layers that the model's author built from the backend's library."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def matches(self, module: nn.Module) -> bool:
        return self._backend.is_native(module)

    def reason_to_skip(self, module: nn.Module) -> str:
        return _misfit(module.parameters(), self._backend.options.recipe)

    def convert(self, module: nn.Module) -> nn.Module:
        self._backend.adopt(module, in_fp8=True)
        return module

    def leave(self, module: nn.Module) -> None:
        self._backend.adopt(module, in_fp8=False)


class LinearLayers(Converter):
    def __init__(
        self,
        backend: Backend,
        in_blocks: Collection[nn.Module],
        has_native_layers: bool,
        experts: Collection[nn.Module],
    ) -> None:
        """`experts` are the modules that the model's own loop over its experts calls."""
        self._backend, self._in_blocks, self._has_native_layers = backend, in_blocks, has_native_layers
        self._experts = experts

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def reason_to_skip(self, module: nn.Module) -> str:
        if module not in self._in_blocks:
            return "outside the blocks"
        if self._has_native_layers:
            return "the model has TE layers of its own, and is taken as it is"
        if type(module) is not nn.Linear or "forward" in vars(module) or "weight" not in matrices(module):
            return f"a customised {type(module).__name__}, whose behaviour a swap would lose"
        if module in self._experts and self._backend.options.recipe == "delayed":
            return "an expert that is not grouped, whose delayed scales the ranks could not agree on"
        return _misfit(module.parameters(), self._backend.options.recipe)

    def convert(self, module: Any) -> nn.Module:
        return carry_over(module, self._backend.convert(module))


class OtherMatrices(Converter):
    """Last in the list, so that no weight matrix of a block goes unnamed."""

    def __init__(self, in_blocks: Collection[nn.Module], experts: Collection[nn.Module]) -> None:
        self._in_blocks, self._experts = in_blocks, experts

    def matches(self, module: nn.Module) -> bool:
        return module in self._in_blocks and bool(matrices(module))

    def reason_to_skip(self, module: nn.Module) -> str:
        if module in self._experts:
            return "stacked experts that are not grouped"
        if type(module).__name__ == "Conv1D":
            return "Conv1D, which stores its weight transposed"
        return f"{type(module).__name__} holds {', '.join(matrices(module))} itself, and only nn.Linear is converted"


def _misfit(parameters: Iterable[nn.Parameter], recipe: str) -> str:
    tile = alignment(recipe)
    odd = any(size % tile for weight in parameters if weight.dim() >= 2 for size in weight.shape[-2:])
    return f"a width is not a multiple of {tile}" if odd else ""
