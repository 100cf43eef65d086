"""What to tell someone whose budget is too small."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from composer_ext.core.options import Options
from composer_ext.core.sizes import format_size
from composer_ext.environment.run_spec import FP8_KEY
from composer_ext.errors import ComposerExtError
from composer_ext.planner.estimate import Estimate
from composer_ext.planner.timeline import (
    ACTIVATIONS,
    BUFFERS,
    COPIES,
    GATHERED,
    GRADIENTS,
    LOSS,
    STATE,
    STEP,
    WEIGHTS,
)
from composer_ext.planner.workload import Workload

# A change is listed only if it may free this share of the memory that is lacking.
_WORTH_LISTING = 0.1
_FULL_SHARD = "fsdp_config.sharding_strategy=FULL_SHARD"


class Way(NamedTuple):
    """A change that makes a run need less memory."""

    saving: float
    """About what it frees at the peak."""
    text: str
    overrides: tuple[str, ...] = ()
    """Empty unless it trains the same model in the same way, and so may be tried for the user."""
    world_size: int | None = None


class OverBudgetError(ComposerExtError):
    """No plan fits."""

    smallest: Estimate
    """The plan that needs least."""


def over_budget(job: Workload, options: Options, budget: int, smallest: Estimate) -> OverBudgetError:
    least = job.hardware.with_reserve(smallest.peak)
    # Rounded up, so that the figure can be pasted.
    enough = (
        f"{math.ceil(least / 2**30 * 100) / 100}GiB" if least >= 2**30 else f"{math.ceil(least / 2**20 * 10) / 10}MiB"
    )
    sizes = sorted([*smallest.by_kind.items(), ("reserve", least - smallest.peak)], key=lambda item: -item[1])
    listed = [way.text for way in sorted(ways_out(job, options, budget, smallest), key=lambda way: -way.saving)]
    first = f"Raise the budget to {enough}, or:"
    if options.budget == "auto":
        first = "That is more than the device has free. These would help, the first most:"
        if smallest.peak <= budget:
            listed.append("run without the reserve, at the risk of running out of memory, with `budget: null`")
    error = OverBudgetError(
        f"No plan fits in {format_size(budget)}. The least that would fit is {enough}.",
        f"That plan needs: {'; '.join(f'{kind} {format_size(size)}' for kind, size in sizes if size > least / 200)}.",
        "".join([first, *(f"\n- {way}" for way in listed)]),
        id="over-budget",
    )
    error.smallest = smallest
    return error


def ways_out(job: Workload, options: Options, budget: int, smallest: Estimate) -> list[Way]:
    """The changes that would help, from the one that costs least."""
    limit, sizes = job.hardware.without_reserve(budget), smallest.by_kind
    ways = [
        *_given_settings(job, options, sizes),
        *_gradients_and_replicas(job, sizes),
        _fewer_tokens(job, sizes, tokens_too_many(job, budget, smallest)),
        *_more_devices(job, sizes, limit),
        *_optimizer(job, sizes),
    ]
    enough = min(_WORTH_LISTING * (smallest.peak - limit), max(way.saving for way in ways))
    return [way for way in ways if way.saving >= max(enough, 1)]


def tokens_too_many(job: Workload, budget: int, smallest: Estimate) -> float:
    """By what factor a rank's tokens in a microbatch must fall. Infinite if the rest does not fit by itself."""
    by_token = smallest.by_kind[ACTIVATIONS] + smallest.by_kind[LOSS]
    room = job.hardware.without_reserve(budget) - (smallest.peak - by_token)
    return by_token / room if room > 0 else math.inf


def higher_degree(job: Workload, factor: float) -> int:
    """The least context-parallel degree that cuts a rank's tokens by `factor`, or else the highest."""
    return next((d for d in job.higher_degrees if d >= factor * job.context_degree), job.higher_degrees[-1])


def _given_settings(job: Workload, options: Options, sizes: dict[str, int]) -> Iterator[Way]:
    """Those that keep more than the planner's own choice could."""

    def remove(key: str, saving: float, *overrides: str) -> Way:
        text = f"remove fp8_ckpt's {key}, which the planner leaves as given"
        return Way(saving, text, tuple(f"{FP8_KEY}.{override}" for override in overrides))

    checkpoint, given = options.checkpoint, options.checkpoint.model_fields_set
    # An override can't remove one key, but it can empty the section.
    reset = "checkpoint=null", *(["checkpoint.reentrant=true"] if checkpoint.reentrant else [])
    if "targets" in given and checkpoint.targets not in ("all", {"block": "all"}):
        yield remove("checkpoint.targets", sizes[ACTIVATIONS] + sizes[COPIES], *reset)
    if checkpoint.kept:
        yield remove("checkpoint.keep", sizes[ACTIVATIONS] / 2, *reset)
    if "offload" in given and checkpoint.offload is not True and job.hardware.host_bytes:
        yield remove("checkpoint.offload", sizes[ACTIVATIONS] / 2, *reset)
    if job.shards > 1 and options.fsdp_reshard not in (None, "all"):
        yield remove("fsdp_reshard", sizes[GATHERED], "fsdp_reshard=null")
    if job.shards > 1 and options.fsdp_units is not None:
        yield remove("fsdp_units", (sizes[GATHERED] + sizes[BUFFERS]) / 2, "fsdp_units=null")
    if options.fp8.cache_weights:
        yield remove("fp8.cache_weights", sizes[COPIES], "fp8.cache_weights=false")


def _gradients_and_replicas(job: Workload, sizes: dict[str, int]) -> Iterator[Way]:
    if job.must_hold_gradients and job.shards > 1:
        override = "fsdp_config.reduce_every_microbatch=true"
        yield Way(sizes[GRADIENTS] / 2, f"set {override}, so that no rank holds whole gradients", (override,))
    if job.shards < job.world_size:
        overrides = [_FULL_SHARD]
        if job.sharding:
            overrides += [f"fsdp_config.data_parallel_{kind}_degree=null" for kind in ("shard", "replicate")]
        saving = _sharded(job, sizes) * (1 - job.shards / job.world_size)
        yield Way(saving, f"shard over all ranks, with {' '.join(overrides)}", tuple(overrides))


def _fewer_tokens(job: Workload, sizes: dict[str, int], factor: float) -> Way:
    by_token, samples = sizes[ACTIVATIONS] + sizes[LOSS], job.samples
    if samples > 1:
        size = max(n for n in range(1, samples) if samples % n == 0 and (n == 1 or n * factor <= samples))
        text, override, left = "take smaller microbatches", f"device_train_microbatch_size={size}", size / samples
    elif job.higher_degrees:
        degree = higher_degree(job, factor)
        override = f"cp_config.context_parallel_degree={degree}"
        text, left = "split each sequence among ranks", job.context_degree / degree
    else:
        return Way(by_token / 2, "lower max_seq_len")
    return Way(by_token * (1 - left), f"{text}, with {override}", (override,) if factor < math.inf else ())


def _more_devices(job: Workload, sizes: dict[str, int], limit: int) -> Iterator[Way]:
    if job.shards == job.world_size:
        sharded, lacking = _sharded(job, sizes), sum(sizes.values()) - limit
        wanted = max(min(sharded - lacking, limit / 2), limit / 8, 1)
        ranks = job.world_size * 2 ** max(1, math.ceil(math.log2(max(sharded, 1) / wanted)))
        overrides = () if job.sharding else (_FULL_SHARD,)
        text = ", with ".join([f"shard over more devices, such as {ranks}", *overrides])
        yield Way(sharded * (1 - job.world_size / ranks), text, overrides, ranks)


def _optimizer(job: Workload, sizes: dict[str, int]) -> Iterator[Way]:
    trained = sum(weight.nbytes for weight in job.model.parameters() if weight.requires_grad) / job.shards
    if sizes[STATE] > 1.5 * trained:
        yield Way(sizes[STATE] / 2, "halve the optimizer's state with optimizer.name=adam_mini")


def _sharded(job: Workload, sizes: dict[str, int]) -> int:
    """What falls with the number of shards."""
    return sizes[WEIGHTS] + sizes[STATE] + sizes[STEP] + (0 if job.must_hold_gradients else sizes[GRADIENTS])
