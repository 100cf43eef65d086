"""The callback that shards a run, and what can't be sharded."""

from collections.abc import Sequence
from typing import Any

from composer import Algorithm, Callback

from composer_ext.algorithm import FP8Checkpointing
from composer_ext.console import notice
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.callback import Sharding
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.migration import MigratingLoadPlanner


def starts_on_meta(config: RunConfig, ranks: RankLayout) -> bool:
    """Only sharding gains from a model with no weights yet."""
    return ranks.fsdp is not None and config.model.init_device in ("meta", "mixed")


def sharding_callbacks(
    config: RunConfig, context: RunContext, model: Any, algorithms: Sequence[Algorithm]
) -> list[Callback]:
    if config.fsdp_config is None:
        return []
    if context.ranks.fsdp is None:
        notice("One device: nothing is sharded, and of fsdp_config only the activation_* keys apply.")
        return []
    _refuse_what_needs_whole_weights(config)
    fp8_ckpt = next((algorithm for algorithm in algorithms if isinstance(algorithm, FP8Checkpointing)), None)
    initial_tensors = model.initial_tensors(config.seed) if starts_on_meta(config, context.ranks) else None
    load_planner = MigratingLoadPlanner(strict_weights=config.load_strict_model_weights)
    return [Sharding(context.ranks, fp8_ckpt, initial_tensors, context.microbatches, load_planner)]


def _refuse_what_needs_whole_weights(config: RunConfig) -> None:
    """These parts of Composer take a shard for the whole tensor. Some then fail, and the others are silently wrong."""
    keys = [f"algorithms.{name}" for name in ("ema", "swa") if name in config.algorithms]
    keys += [f"callbacks.{name}" for name in ("optimizer_monitor",) if name in config.callbacks]
    if config.algorithms.get("gradient_clipping", {}).get("clipping_type") == "adaptive":
        keys.append("algorithms.gradient_clipping.clipping_type: adaptive")
    if keys:
        fix = "Remove it, or set fsdp_config=null to keep the whole model on every rank."
        if "optimizer_monitor" in config.callbacks:
            fix += " Every run logs `grad_norm` without the monitor."
        raise ComposerExtError(
            f"{', '.join(keys)} can't be used with fsdp_config.",
            "Composer wrote this for whole weights, and FSDP2 gives it shards.",
            fix,
            id="needs-whole-weights",
        )
