"""torch.compile, one function for each kind of block."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch

# Neither the error for a graph break nor the memory budget has a public name.
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._functorch import config as partitioner

from composer_ext.cpu_matmul import with_onednn

__all__ = ["GraphBreak", "compile_apart", "memory_budget"]


def compile_apart(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile `function` with a cache of its own.

    Dynamo allows eight graphs for a code object and then runs it eagerly. Shared among every kind of block, both
    sides of a toggle and a last short batch, that would be too few.
    """

    def block(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch.compile(
        FunctionType(block.__code__.replace(), globals(), closure=block.__closure__), **with_onednn(keywords)
    )


def memory_budget(share: float | None) -> AbstractContextManager[Any]:
    """A context in which what gets compiled keeps at most this share of its activations."""
    return nullcontext() if share is None else partitioner.patch(activation_memory_budget=share)  # type: ignore[attr-defined]
