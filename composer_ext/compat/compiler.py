"""torch.compile's errors and settings, which have no public names. An unknown setting raises when it is applied."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._dynamo import config as dynamo
from torch._dynamo.exc import FailOnRecompileLimitHit as TooManyGraphs
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._functorch import config as partitioner
from torch._inductor import config as inductor
from torch._inductor import list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass

__all__ = [
    "ROUNDS_ON_CPU",
    "GraphBreak",
    "TooManyGraphs",
    "activation_budget",
    "eager_random_numbers",
    "graph_limit",
    "side_effects_in_checkpoints",
    "with_eager_rounding",
]

# torch 2.7's C++ for a CPU fails on `with_eager_rounding`, or removes the roundings again. 2.16's keeps them.
ROUNDS_ON_CPU = torch.__version__ >= (2, 16)  # type: ignore[operator]


def eager_random_numbers() -> Any:
    """A decorator or context in which inductor draws from torch's own generator, as eager code does."""
    return inductor.patch(fallback_random=True)  # type: ignore[attr-defined]


def with_eager_rounding(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of torch.compile with which inductor rounds to bf16 between fused operations, as eager code does.

    They are options because those also reach the backward, which is compiled later. A mode is a set of options.
    """
    rest = {key: value for key, value in keywords.items() if key not in ("mode", "options")}
    options: dict[str, Any] = {"emulate_precision_casts": True}
    if torch.__version__ < (2, 8):  # type: ignore[operator]
        options["post_grad_custom_post_pass"] = _RoundEverywhere()
    options |= list_mode_options(keywords.get("mode") or "default", keywords.get("dynamic"))
    return rest | {"options": options | (keywords.get("options") or {})}


class _RoundEverywhere(CustomGraphPass):
    """torch 2.7 marks only pointwise operations for that rounding, and so leaves out autocast's own casts."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16):
                node.meta["low_precision_pointwise_barrier"] = True

    def uuid(self) -> str:
        return "composer-ext-round-everywhere-1"


def graph_limit(graphs: int) -> AbstractContextManager[Any]:
    """A context in which one more graph of a function raises `TooManyGraphs`, where Dynamo would run it eagerly."""
    return dynamo.patch(recompile_limit=graphs, fail_on_recompile_limit_hit=True)  # type: ignore[attr-defined]


def side_effects_in_checkpoints() -> AbstractContextManager[Any]:
    """A context in which a traced checkpoint may append to a list. Before torch 2.10 that is a graph break."""
    if torch.__version__ < (2, 10):  # type: ignore[operator]
        return nullcontext()
    return dynamo.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)  # type: ignore[attr-defined]


def activation_budget(share: float) -> AbstractContextManager[Any]:
    """A context in which what gets compiled keeps at most this share of its activations."""
    return partitioner.patch(activation_memory_budget=share)  # type: ignore[attr-defined]
