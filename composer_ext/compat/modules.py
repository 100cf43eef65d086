"""The private names of `nn.Module`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

# The attributes that hold every module's weights, children and hooks, and those that replace its call.
MACHINERY = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_compiled_call_impl"}


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module whose parameters and children can be replaced without touching the original's."""
    other = copy.copy(module)
    vars(other).update(_parameters=dict(module._parameters), _modules=dict(module._modules))
    return other


@contextmanager
def substituted(tensors: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Let modules see other tensors as their parameters or buffers, which `setattr` would refuse."""
    homes = [(module._parameters if name in module._parameters else module._buffers, name) for module, name in tensors]
    originals = [home[name] for home, name in homes]

    def place(values: Any) -> None:
        for (home, name), value in zip(homes, values, strict=True):
            home[name] = value

    place(tensors.values())
    try:
        yield
    finally:
        place(originals)
