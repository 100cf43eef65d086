"""Move what checkpoints keep to host memory and back, on a side stream, while other modules compute.

A module's tensors leave during the next offloaded module's forward, and return during that one's backward. So the
device holds one more module's tensors than it computes with, and the last module's never leave.

The allocator may reuse memory as soon as Python lets go of it. So a tensor that is being copied is held until the
compute stream has been told to wait for the copy. Unlike `record_stream`, this frees it at a point that can be planned.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from composer_ext.compat.autograd import write_count

_in_flight: defaultdict[torch.device, list[Tensor]] = defaultdict(list)


class Movable:
    """A tensor that is on its device, or in host memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, write_count(tensor)
        self._device, self._was_changed = tensor.device, False
        self._host: Tensor | None = None
        self._layout: tuple[torch.Size, tuple[int, ...]] | None = None

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    @property
    def changed(self) -> bool:
        """Whether it was written to while on its device."""
        return self._was_changed or write_count(self._tensor) != self._version

    @property
    def has_memory(self) -> bool:
        """Weights that FSDP has gathered in FP8, and joined ones, are freed after forward and refilled in place."""
        return self._tensor.untyped_storage().nbytes() > 0

    def start_leaving(self) -> None:
        # The whole span moves, so that strides, and with them the choice of kernels, stay the same.
        tensor = self._tensor
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self._host = torch.empty(span, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        _start_copy(self._host, tensor.as_strided((span,), (1,)), self._device)

    def finish_leaving(self) -> None:
        assert self._host is not None
        self._layout = self._tensor.shape, self._tensor.stride()
        self._replace(self._host)
        self._host = None

    def start_returning(self) -> None:
        if self._layout:
            target = torch.empty_like(self._tensor, device=self._device)
            _start_copy(target, self._tensor, self._device)
            self._replace(target.as_strided(*self._layout))
            self._layout = None

    def _replace(self, tensor: Tensor) -> None:
        self._was_changed = self.changed
        self._tensor, self._version = tensor, write_count(tensor)


class Group:
    """What one call of a module keeps. It holds nothing alive: autograd's graph does."""

    def __init__(self, earlier: "Group | None") -> None:
        self._earlier = weakref.ref(earlier) if earlier else None
        self._members: list[weakref.ref[Movable]] = []
        self.needed = False
        """Whether its backward has begun."""

    def add(self, movable: Movable) -> None:
        self._members.append(weakref.ref(movable))

    def members(self) -> list[Movable]:
        return [movable for member in self._members if (movable := member()) is not None]

    def recall(self) -> None:
        """Make its tensors ready for use, and start on those that backward needs next."""
        if self.needed:
            return
        self.needed = True
        for movable in self.members():
            movable.start_returning()
        _wait_for_copies()
        if self._earlier and (earlier := self._earlier()):
            for movable in earlier.members():
                movable.start_returning()


class Offloader:
    """Knows the order in which one model's offloaded modules ran."""

    def __init__(self) -> None:
        self.group: Group | None = None
        """That of the forward which is running."""
        self._last: weakref.ref[Group] | None = None

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around an offloaded module's forward. One that is inside another adds to the outer one's group."""
        if self.group:
            yield
            return
        earlier = self._last() if self._last else None
        leaving = [it for it in earlier.members() if it.has_memory] if earlier and not earlier.needed else []
        for movable in leaving:
            movable.start_leaving()
        self.group = Group(earlier)
        self._last = weakref.ref(self.group)
        try:
            yield
        finally:
            self.group = None
            _wait_for_copies()
            for movable in leaving:
                movable.finish_leaving()


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()  # On the current device, which is the only one that a rank uses.


def _start_copy(target: Tensor, source: Tensor, device: torch.device) -> None:
    streams, side = torch.get_device_module(device), _side_stream(device)
    # The source may still be being computed, and the target's memory may still be read by what had it before.
    side.wait_stream(streams.current_stream(device))
    with streams.stream(side):
        target.copy_(source, non_blocking=True)
    _in_flight[device] += target, source


def _wait_for_copies() -> None:
    """The compute stream waits. Python does not."""
    while _in_flight:
        device, _held = _in_flight.popitem()
        torch.get_device_module(device).current_stream(device).wait_stream(_side_stream(device))
