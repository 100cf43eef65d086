"""torch.compile, one function for each kind of block."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FunctionType
from typing import Any

import torch

from composer_ext.compat.compiler import (
    ROUNDS_ON_CPU,
    TooManyGraphs,
    activation_budget,
    eager_random_numbers,
    graph_limit,
    with_eager_rounding,
)
from composer_ext.core.recompute.tensors import take_tensors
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
    return eager_random_numbers()(_rounding_as_eager(own, keywords))


def _rounding_as_eager(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Left to itself, inductor rounds to bf16 only what it writes to memory, and a recompute writes other tensors.

    FP8 enlarges that last bit: a value lands on another of its steps, or a maximum moves and with it every value.
    """
    if not _is_inductor(keywords):
        return torch.compile(function, **keywords)
    rounding = torch.compile(function, **with_eager_rounding(keywords))
    if ROUNDS_ON_CPU:
        return rounding
    plain = torch.compile(function, **keywords)

    def call(*args: Any, **kwargs: Any) -> Any:
        on_cpu = all(tensor.is_cpu for tensor in take_tensors((args, kwargs))[0])
        return (plain if on_cpu else rounding)(*args, **kwargs)

    return call


def skips_roundings(keywords: Mapping[str, Any], arguments: Any) -> bool:
    """Whether this call is in 16 bits on a CPU, with an inductor that can't be made to round there as eager code."""
    if ROUNDS_ON_CPU or not _is_inductor(keywords):
        return False
    floats = [tensor for tensor in take_tensors(arguments)[0] if tensor.is_cpu and tensor.is_floating_point()]
    return any(tensor.itemsize == 2 or torch.is_autocast_enabled("cpu") for tensor in floats)


def _is_inductor(keywords: Mapping[str, Any]) -> bool:
    return keywords.get("backend", "inductor") == "inductor"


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
