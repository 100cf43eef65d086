"""torch.compile's errors and settings, which have no public names. An unknown setting raises when it is applied."""

from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import config as dynamo
from torch._dynamo.exc import FailOnRecompileLimitHit as TooManyGraphs
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._functorch import config as partitioner
from torch._inductor import config as inductor

__all__ = ["GraphBreak", "TooManyGraphs", "activation_budget", "eager_random_numbers", "graph_limit"]


def eager_random_numbers() -> Any:
    """A decorator or context in which inductor draws from torch's own generator, as eager code does."""
    return inductor.patch(fallback_random=True)  # type: ignore[attr-defined]


def graph_limit(graphs: int) -> AbstractContextManager[Any]:
    """A context in which one more graph of a function raises `TooManyGraphs`, where Dynamo would run it eagerly."""
    return dynamo.patch(recompile_limit=graphs, fail_on_recompile_limit_hit=True)  # type: ignore[attr-defined]


def activation_budget(share: float) -> AbstractContextManager[Any]:
    """A context in which what gets compiled keeps at most this share of its activations."""
    return partitioner.patch(activation_memory_budget=share)  # type: ignore[attr-defined]
