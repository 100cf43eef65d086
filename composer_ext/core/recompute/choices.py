"""Have a recompute send each token to the experts that its forward chose.

A kernel that adds in a varying order can change a router's scores in the last bit, and with them a close choice. The
backward would then be that of another function. So the forward's top-k indices are kept, and the recompute takes its
values at those.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_current: ContextVar["Choices | None"] = ContextVar("choices", default=None)


class Choices:
    """Those of one checkpointed call."""

    def __init__(self) -> None:
        self._made: list[Tensor] = []
        self._replay: Iterator[Tensor] | None = None

    @contextmanager
    def following(self, replays: bool) -> Iterator[None]:
        self._replay = iter(self._made) if replays else None
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def settle(self, indices: Tensor) -> Tensor:
        if self._replay is None:
            self._made.append(indices.clone())
            return indices
        # A recompute that has taken another path altogether is for the guard to report.
        earlier = next(self._replay, indices)
        return earlier.clone() if earlier.shape == indices.shape else indices


def same_choices(router: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `router`. In a recompute, each of its `topk` picks what it picked in the forward."""
    if torch.compiler.is_compiling() or (choices := _current.get()) is None:
        return router(*args, **kwargs)
    with _TopK(choices):
        return router(*args, **kwargs)


def keep_choices(router: nn.Module) -> None:
    """For the module whose forward picks the experts."""
    if "forward" not in vars(router):
        vars(router)["forward"] = MethodType(forward, router)


# By this name, a pickled module finds its class's own again.
def forward(router: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return same_choices(type(router).forward, router, *args, **kwargs)


class _TopK(TorchFunctionMode):
    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self._choices = choices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.topk, Tensor.topk):
            return function(*args, **kwargs)
        given = dict(zip(("input", "k", "dim"), args, strict=False)) | kwargs
        with torch.no_grad():
            picked = function(*args, **kwargs)
        indices = self._choices.settle(picked.indices)
        return type(picked)((given["input"].gather(given.get("dim", -1), indices), indices))
