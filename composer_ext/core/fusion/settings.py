"""A module's plain attributes. A fusion that bypasses the module's forward holds only while they stay as they were."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from composer_ext.compat.modules import MACHINERY

_NO_SETTINGS = MACHINERY | {"training"}


def settings_of(module: nn.Module) -> dict[str, Hashable]:
    return {key: _comparable(value) for key, value in vars(module).items() if key not in _NO_SETTINGS}


def changed_setting(module: nn.Module, before: dict[str, Hashable]) -> str | None:
    """Libraries leave marks on modules, so a new attribute counts only if it hides one of the class's."""
    now = settings_of(module)
    changed = (key for key, value in before.items() if key not in now or now[key] != value)
    hiding = (key for key in now.keys() - before.keys() if hasattr(type(module), key))
    return next(changed, None) or next(hiding, None)


def holds_tensors(module: nn.Module) -> bool:
    """Other than its parameters. Their values may differ from block to block, and change at any time."""
    own = (value for key, value in vars(module).items() if key not in _NO_SETTINGS)
    return any(isinstance(value, Tensor) for value in (*own, *module.buffers(recurse=False)))


def _comparable(value: Any) -> Hashable:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return tuple((key, _comparable(item)) for key, item in value.items())
    return "object", id(value)
