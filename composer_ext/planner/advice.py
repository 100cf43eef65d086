"""What to tell someone whose budget is too small."""

import math
from collections.abc import Iterator

from composer_ext.core.options import Options
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError
from composer_ext.planner.estimate import Estimate
from composer_ext.planner.timeline import COPIES, GRADIENTS, STATE, TRACED, WEIGHTS
from composer_ext.planner.workload import Workload


class OverBudgetError(ComposerExtError):
    """No plan fits."""


def over_budget(job: Workload, options: Options, budget: int, smallest: Estimate) -> OverBudgetError:
    least = job.hardware.with_reserve(smallest.peak)
    # Rounded up, so that the figure can be pasted.
    enough = (
        f"{math.ceil(least / 2**30 * 100) / 100}GiB" if least >= 2**30 else f"{math.ceil(least / 2**20 * 10) / 10}MiB"
    )
    sizes = sorted([*smallest.by_kind.items(), ("reserve", least - smallest.peak)], key=lambda item: -item[1])
    ways = sorted(_ways_out(job, options, smallest.by_kind), reverse=True)
    first = f"Raise the budget to {enough}, or:"
    if options.budget == "auto":
        first = "`auto` is already all that the device has free. Do one of these:"
        if smallest.peak <= budget:
            ways.append((0, "run without the reserve, at the risk of running out of memory, with `budget: null`"))
    return OverBudgetError(
        f"No plan fits in {format_size(budget)}. The least that would fit is {enough}.",
        f"That plan needs: {'; '.join(f'{kind} {format_size(size)}' for kind, size in sizes if size > least / 200)}.",
        "".join([first, *(f"\n- {way}" for _, way in ways)]),
        id="over-budget",
    )


def _ways_out(job: Workload, options: Options, sizes: dict[str, int]) -> Iterator[tuple[float, str]]:
    """Each with about what it would save, to put them in order."""
    sharded = sizes[WEIGHTS] + sizes[STATE] + sizes[GRADIENTS]
    yield sum(sizes[kind] for kind in TRACED) / 2, "lower device_train_microbatch_size or max_seq_len"
    if job.sharding and job.sharding.holds_gradients and job.shards > 1:
        yield sizes[GRADIENTS], "set fsdp_config.reduce_every_microbatch=true, so that no rank holds whole gradients"
    if job.shards < job.world_size:
        yield sharded, "shard over all ranks, with fsdp_config.sharding_strategy=FULL_SHARD"
    else:
        yield (sizes[WEIGHTS] + sizes[STATE]) / 2, "shard over more devices, with FSDP"
    if sizes[STATE] > 1.5 * sizes[WEIGHTS]:
        yield sizes[STATE] / 2, "halve the optimizer's state with optimizer.name=adam_mini"
    if options.fp8.cache_weights:
        yield sizes[COPIES], "set fp8.cache_weights=false"
    given = [f"checkpoint.{key}" for key in ("targets", "keep") if key in options.checkpoint.model_fields_set]
    if given := given + [key for key in ("fsdp_units", "fsdp_reshard") if getattr(options, key) is not None]:
        yield math.inf, f"remove {' and '.join(given)}, which the planner leaves as given"
