"""Reach the tensors inside a module's arguments and outputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from composer_ext.compat.containers import tree_map


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index


def take_tensors(value: Any) -> tuple[list[Tensor], Any]:
    """The distinct tensors in `value`, and a copy of its containers that holds none of them."""
    tensors: list[Tensor] = []
    slots: dict[int, _Slot] = {}

    def take(tensor: Tensor) -> _Slot:
        if id(tensor) not in slots:
            slots[id(tensor)] = _Slot(len(tensors))
            tensors.append(tensor)
        return slots[id(tensor)]

    return tensors, _replace(value, Tensor, take)


def put_tensors(template: Any, tensors: list[Tensor]) -> Any:
    return _replace(template, _Slot, lambda slot: tensors[slot.index])


def _replace(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, _replace(getattr(leaf, field.name), kind, function))
        return leaf

    return tree_map(visit, value)
