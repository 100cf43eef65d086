"""torch.compile, one function for each kind of block."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FunctionType
from typing import Any

import torch

from composer_ext.compat.compiler import TooManyGraphs, activation_budget, eager_random_numbers, graph_limit
from composer_ext.errors import ComposerExtError

_MOST_GRAPHS = 32
# A code object owns its Dynamo cache, and freeing one can crash Dynamo (pytorch#140998). They hold no weights.
_NEVER_FREED: list[CodeType] = []


def compile_apart(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile `function` with a cache of its own.

    Dynamo allows eight graphs for a code object and then runs it eagerly. Shared among every kind of block, both
    sides of a toggle and a last short batch, that would be too few.
    """

    def block(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo remembers shapes by the code's name. Under one name, another block's would make this one's dynamic.
    code = block.__code__.replace(co_name=f"block_{len(_NEVER_FREED)}")
    own = FunctionType(code, globals(), closure=block.__closure__)
    _NEVER_FREED.append(code)
    # With torch's own random numbers, a block draws the same dropout whether it runs compiled or eagerly.
    return eager_random_numbers()(torch.compile(own, **keywords))


def never_eager(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For use inside a non-reentrant checkpoint, whose recompute must save the very tensors that its forward saved.

    Past its limit of graphs Dynamo would run eagerly, and TE's checkpoint would not notice the difference.
    """

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with graph_limit(_MOST_GRAPHS):
                return compiled(module, *args, **kwargs)
        except TooManyGraphs as error:
            raise ComposerExtError(
                f"{type(module).__name__} has been compiled {_MOST_GRAPHS} times, and would be again.",
                "Its inputs keep changing shape, or one of its graph breaks can't be cached.",
                "Set `compile: {dynamic: true}` for the first. `checkpoint.reentrant: true` mends either.",
                id="recompile-limit",
            ) from error

    return call


def memory_budget(share: float | None) -> AbstractContextManager[Any]:
    """A context in which what gets compiled keeps at most this share of its activations."""
    return nullcontext() if share is None else activation_budget(share)
