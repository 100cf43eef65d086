"""Find the places in which a module keeps state: attributes, buffers, and the containers and objects that they hold."""

import random
import sys
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from inspect import unwrap
from operator import is_
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_ext.compat.autograd import is_view_of_parameter
from composer_ext.compat.modules import MACHINERY, tensor_tables

Content = dict[Any, Any]
# Their layers keep scales and cached weights in attributes, and look after these in a recompute themselves.
_BOOKKEEPERS = ("transformer_engine.", "composer_ext.core.", "composer_ext.planner.")
# Their objects and globals are no state of the model's. Some, such as loggers, are shared with other threads.
_LIBRARIES = {"torch", "torchao", "transformer_engine", "composer", "composer_ext", *sys.stdlib_module_names}
# Other subclasses may not give back what was put in, as transformers' table of activations does not.
_CONTAINERS = {dict, OrderedDict, defaultdict, Counter, list, deque, set}
_CONSTANTS = {bool, int, float, str, type(None)}
# A longer container is put back as a whole, but not searched.
_LONGEST_SEARCHED = 256


def same(one: Content, other: Content) -> bool:
    return one.keys() == other.keys() and all(map(is_, one.values(), other.values()))


class Place:
    """A dict, or an object's attributes."""

    takes_tensors = True

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def read(self) -> Content:
        return dict(self.holder)

    def write(self, content: Content) -> None:
        self.holder.clear()
        self.holder.update(content)

    def set(self, key: Any, value: Any) -> None:
        self.holder[key] = value


class _Sequence(Place):
    def read(self) -> Content:
        return dict(enumerate(self.holder))

    def write(self, content: Content) -> None:
        self.holder.clear()
        self.holder.extend(content.values())


class _Set(Place):
    takes_tensors = False

    def read(self) -> Content:
        return {id(item): item for item in self.holder}

    def write(self, content: Content) -> None:
        self.holder.clear()
        self.holder.update(content.values())


class _Some(Place):
    """Certain keys of a dict whose others are not ours to touch."""

    def __init__(self, holder: Any, keys: Any) -> None:
        self.holder, self._keys = holder, keys

    def read(self) -> Content:
        return {key: self.holder[key] for key in self._keys if key in self.holder}

    def write(self, content: Content) -> None:
        for key in self.read().keys() - content.keys():
            del self.holder[key]
        self.holder.update(content)


class _Attributes(_Some):
    """A module's, without torch's machinery and without the weights, which FSDP1 keeps there as views."""

    def read(self) -> Content:
        return {
            name: value
            for name, value in self.holder.items()
            if name not in MACHINERY
            and (type(value) in _CONSTANTS or not (isinstance(value, Tensor) and self._is_weight(name, value)))
        }

    def _is_weight(self, name: str, tensor: Tensor) -> bool:
        return name in self._keys or is_view_of_parameter(tensor)


class Reach:
    """All that can be reached from a module, from the names in its code, and from its arguments."""

    def __init__(self, module: nn.Module, arguments: Any, attributes: bool = True) -> None:
        """Without `attributes`, only what the module shares with its replicas."""
        self.contents: list[tuple[Place, Content]] = []
        # Those that need no gradient: a name, the tensor, and whether a module holds it directly.
        self.tensors: list[tuple[Any, Tensor, bool]] = []
        self.with_graph: list[Tensor] = []
        self.parameters: list[Tensor] = []
        # A frozen weight may serve as a buffer. Its place is FSDP's too, so it is set only if the weight is written.
        self.frozen: list[tuple[Place, str, Tensor]] = []
        self.generators: list[Any] = []
        modules = list(module.modules())
        self._seen = set(map(id, modules))
        kinds = dict.fromkeys(map(type, modules))
        self._holds_fsdp = FullyShardedDataParallel in kinds  # FSDP1 reshapes its weights as they run.
        self._packages = {package for kind in kinds for package in _packages(kind)}
        for inner in modules if attributes else ():
            self._add_module(inner)
        for kind in kinds:
            for holder, names in _named_by_code(kind):
                self._add(_Some(holder, names))
            for value in _enclosed(kind):
                self._visit("", value)
        self._visit("", arguments)

    def _add_module(self, module: nn.Module) -> None:
        parameters, buffers = tensor_tables(module)
        if _is_bookkeeper(module):
            self._add(_Some(vars(module), ("training",)))
        else:
            self._add(_Attributes(vars(module), parameters), is_attribute=True)
        if buffers:
            self._add(Place(buffers), is_attribute=True)
        self.parameters += [parameter for parameter in parameters.values() if parameter is not None]
        for name, weight in parameters.items():
            if type(weight) is nn.Parameter and not (weight.requires_grad or weight.is_meta or self._holds_fsdp):
                self.frozen.append((_Some(parameters, (name,)), name, weight))

    def _add(self, place: Place, is_attribute: bool = False) -> None:
        content = place.read()
        self.contents.append((place, content))
        if len(content) <= _LONGEST_SEARCHED:
            for key, value in content.items():
                if type(value) not in _CONSTANTS:
                    self._visit(key, value, is_attribute)

    def _visit(self, name: Any, value: Any, is_attribute: bool = False) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                self.with_graph.append(value)
            elif not (value.requires_grad or isinstance(value, DTensor) or value.is_meta or value.is_sparse):
                self.tensors.append((name, value, is_attribute))
        elif isinstance(value, tuple):
            for item in value[:_LONGEST_SEARCHED]:
                if type(item) not in _CONSTANTS:
                    self._visit(name, item)
        elif type(value) in _CONTAINERS:
            self._add((Place if isinstance(value, dict) else _Set if isinstance(value, set) else _Sequence)(value))
        elif isinstance(value, nn.Module):  # Such as the model itself. Its children are no part of this module.
            if not _is_bookkeeper(value):
                self._add(_Attributes(vars(value), tensor_tables(value)[0]))
        elif isinstance(value, torch.Generator) or type(value) is random.Random:
            self.generators.append(value)
        elif isinstance(value, SimpleNamespace | UserDict | UserList) or self._is_the_models(value):
            self._add(Place(vars(value)))

    def _is_the_models(self, value: Any) -> bool:
        """An object of a class from the same package as the module's."""
        return _package(type(value)) in self._packages and hasattr(value, "__dict__") and not isinstance(value, type)


def _is_bookkeeper(module: nn.Module) -> bool:
    kind: type = type(module)
    return _keeps_books(kind)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


@lru_cache(maxsize=1024)
def _packages(kind: type) -> set[str]:
    return set(map(_package, kind.__mro__)) - _LIBRARIES


@lru_cache(maxsize=1024)
def _keeps_books(kind: type) -> bool:
    return issubclass(kind, FullyShardedDataParallel) or any(
        base.__module__.startswith(_BOOKKEEPERS) for base in kind.__mro__
    )


@lru_cache(maxsize=1024)
def _functions(kind: type) -> list[FunctionType]:
    """The class's `forward`, and the methods and functions that it names, and so on. None of a library's."""
    found: list[FunctionType] = []
    pending = [vars(base).get("forward") for base in kind.__mro__]
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType):
            function = unwrap(function)
        if isinstance(function, FunctionType) and function not in found and _package(function) in _packages(kind):
            found.append(function)
            for name in function.__code__.co_names:
                pending += [function.__globals__.get(name), *(vars(base).get(name) for base in kind.__mro__)]
    return found


@lru_cache(maxsize=1024)
def _named_by_code(kind: type) -> list[tuple[dict[str, Any], list[str]]]:
    """The globals that this code names and that can hold state, such as a list of auxiliary losses."""
    scopes: dict[int, tuple[dict[str, Any], list[str]]] = {}
    for function in _functions(kind):
        scope = function.__globals__
        for name in function.__code__.co_names:
            if type(scope.get(name)) in (*_CONTAINERS, Tensor, bool, int, float, SimpleNamespace):
                scopes.setdefault(id(scope), (scope, []))[1].append(name)
    return list(scopes.values())


def _enclosed(kind: type) -> Iterator[Any]:
    """The containers in this code's closures, and those that it names on the class."""
    for function in _functions(kind):
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # A cell may be empty.
                if type(cell.cell_contents) in _CONTAINERS:
                    yield cell.cell_contents
    yield from _on_the_class(kind)


@lru_cache(maxsize=1024)
def _on_the_class(kind: type) -> list[Any]:
    names = {name for function in _functions(kind) for name in function.__code__.co_names}
    values = (vars(base).get(name) for name in sorted(names) for base in kind.__mro__)
    return [value for value in values if type(value) in _CONTAINERS]
