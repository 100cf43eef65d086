"""transformers 5 collects routers' logits and attention weights through hooks, into a private context variable.

A tensor that leaves a block that way has no gradient under the reentrant checkpoint, and the compiler can't read the
variable. So a block's hooks are given a collection of their own, which the block then returns.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from composer_ext.compat.compiler import side_effects_in_checkpoints

Forward = Callable[..., Any]
# transformers 4 has no such module, and returns these outputs from its blocks.
_HOME = "transformers.utils.output_capturing"


def returning_collected(forward: Forward, run: Callable[[Forward], Any]) -> Any:
    """`run(forward)`, where what hooks collect passes through the outputs of each call of `forward`."""
    outer = _collection()
    # The hook for hidden states counts those before it, and lies outside the block's forward anyway.
    if outer is None or "hidden_states" in outer:
        return run(forward)
    kinds = list(outer)

    def collecting(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, list[Any]]]:
        own: dict[str, list[Any]] = {kind: [] for kind in kinds}
        with _collecting(own), side_effects_in_checkpoints() if kinds else nullcontext():
            return forward(*args, **kwargs), own

    result, collected = run(collecting)
    for kind, values in collected.items():
        outer[kind] += values
    return result


@contextmanager
def collecting_nothing() -> Iterator[None]:
    """For a forward that must leave no trace."""
    with nullcontext() if _collection() is None else _collecting({}):
        yield


def _variable() -> Any:
    return sys.modules[_HOME]._active_collector if _HOME in sys.modules else None


def _collection() -> dict[str, Any] | None:
    variable = _variable()
    return None if variable is None else variable.get()


@contextmanager
def _collecting(collection: dict[str, list[Any]]) -> Iterator[None]:
    """In the state that the variable has under torch.compile, it is a plain attribute."""
    variable = _variable()
    before = variable.compiling, variable.global_var
    variable.compiling, variable.global_var = True, collection
    try:
        yield
    finally:
        variable.compiling, variable.global_var = before
