"""What a module's forward can read and change beside its arguments' tensors and its weights.

A snapshot is taken before the forward. The recompute runs on what the snapshot holds, and afterwards everything is
as the recompute found it.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from composer_ext.compat.autograd import write_count
from composer_ext.core.recompute.places import Content, Place, Reach, same
from composer_ext.core.recompute.tensors import take_tensors
from composer_ext.errors import ComposerExtError

# A write through `.data`, or by a kernel such as BatchNorm's, is not counted. So what is cheap to copy always is.
_ALWAYS_COPIED_UP_TO = 2**16
Change = tuple[Place, Any, Any]


class Snapshot:
    def __init__(self, module: nn.Module, arguments: Any, written: set[int], learns: bool) -> None:
        """`written` has the ids of other tensors that the forward is known to write. If `learns`, it is added to."""
        reach = Reach(module, arguments)
        self._module, self._contents, self._written = module, reach.contents, written
        self.parameters, self.with_graph = reach.parameters, reach.with_graph
        self._generators = [(generator, _get_state(generator)) for generator in (random, np.random, *reach.generators)]
        self._copies: dict[int, Tensor] = {}
        self._on_trial: dict[int, Tensor] = {}
        self._counts: list[tuple[Any, Tensor, int]] = []
        self._frozen = reach.frozen
        for name, tensor, is_attribute in reach.tensors:
            if is_attribute and tensor.numel() <= _ALWAYS_COPIED_UP_TO:
                self._copies[id(tensor)] = _copy(tensor)
            else:
                self._copy_if_written(tensor, learns)
                self._counts.append((name, tensor, write_count(tensor)))
        for *_, weight in reach.frozen:
            self._copy_if_written(weight, learns and weight.numel() <= _ALWAYS_COPIED_UP_TO)
        # What `changes` compares with.
        self._start = self._contents

    def _copy_if_written(self, tensor: Tensor, learns: bool) -> None:
        is_known = id(tensor) in self._written
        if is_known or learns:
            self._copies[id(tensor)] = _copy(tensor)
            if not is_known:
                self._on_trial[id(tensor)] = tensor

    def finish_forward(self) -> None:
        """Let go of what the forward has left alone."""
        for tensor in self._on_trial.values():
            if torch.equal(tensor, self._copies[id(tensor)]):
                del self._copies[id(tensor)]
            else:
                self._written.add(id(tensor))
        self._on_trial = {}
        self._generators = [(it, state) for it, state in self._generators if _get_state(it) != state]

    def changes(self) -> list[Change]:
        """Each place, key and value that has been set since the forward, or the present recompute, began."""
        return [
            (place, key, value)
            for place, before in self._start
            if not same(now := place.read(), before)
            for key, value in now.items()
            if key not in before or before[key] is not value
        ]

    def stored_with_graph(self) -> list[Change]:
        """The changes that hold a tensor through which a gradient could come back."""
        return [
            (place, key, value)
            for place, key, value in self.changes()
            if place.takes_tensors and any(tensor.grad_fn for tensor in take_tensors(value)[0])
        ]

    def wrote_tensors(self) -> bool:
        """Inside `put_back`: whether a tensor has been changed in place. This waits for the device."""
        return any(write_count(it) or not torch.equal(it, self._copies[key]) for key, it in self._lent.items())

    def changed_others(self) -> bool:
        """Inside `put_back`: whether anything else has changed."""
        return any(not same(place.read(), before) for place, before in self._start) or any(
            _get_state(generator) != state for generator, state in self._generators
        )

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """A recompute may end at any point by an exception, as torch's does once it has what backward needs."""
        self._require_copies()
        # Copied again, since a graph that is retained recomputes again.
        self._lent = lent = {key: _copy(copy) for key, copy in self._copies.items()}
        self._start = [(place, _with_copies(content, lent)) for place, content in self._contents]
        self._start += [(place, {name: lent[id(it)]}) for place, name, it in self._frozen if id(it) in lent]
        found = [(place, place.read()) for place, _ in self._start]
        states = [(generator, _get_state(generator)) for generator, _ in self._generators]
        try:
            _restore(self._start, self._generators)
            yield
        finally:
            _restore(found, states)
            self._start, self._lent = self._contents, {}

    def _require_copies(self) -> None:
        for name, tensor, count in self._counts:
            if id(tensor) not in self._copies and write_count(tensor) != count:
                raise ComposerExtError(
                    f"A recompute of {type(self._module).__name__} would not see the `{name}` that its forward saw.",
                    "That tensor was changed in place before backward, and no copy was kept: the module's first "
                    "forwards did not write to it.",
                    "Assign a new tensor in place of writing to it, or leave the module out of `checkpoint.targets`.",
                    id="state-changed-in-place",
                )


@contextmanager
def undoing_shared_state(module: nn.Module) -> Iterator[None]:
    """For trying out replicas of the module, which have its globals, closures and class attributes."""
    contents = Reach(module, (), attributes=False).contents
    generators = [(generator, _get_state(generator)) for generator in (random, np.random)]
    try:
        yield
    finally:
        _restore(contents, generators)


def _restore(contents: list[tuple[Place, Content]], generators: list[tuple[Any, Any]]) -> None:
    for place, content in contents:
        if not same(place.read(), content):
            place.write(content)
    for generator, state in generators:
        _set_state(generator, state)


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _with_copies(content: Content, copies: dict[int, Tensor]) -> Content:
    return {key: copies.get(id(value), value) for key, value in content.items()} if copies else content


def _get_state(generator: Any) -> Any:
    """In a form that `==` can compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if generator is np.random:
        kind, key, *rest = generator.get_state()
        return kind, key.tobytes(), *rest
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif generator is np.random:
        generator.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))
    else:
        generator.setstate(state)
