"""Search for a microbatch size."""

from collections.abc import Callable
from functools import cache
from typing import Literal

from composer_ext.planner.advice import OverBudgetError
from composer_ext.planner.planner import Plan, Planner

Goal = Literal["largest", "fastest"]


def find_microbatch(planner_for: Callable[[int], Planner], batch_size: int, budget: int, goal: Goal) -> int:
    """The largest size that fits, or the fastest of those that divide a rank's `batch_size` evenly."""

    @cache
    def plan(size: int) -> Plan | None:
        try:
            return planner_for(size).plan(budget)
        except OverBudgetError:
            return None

    # One microbatch a step needs no sum of gradients, and so may fit where a smaller size does not.
    if goal == "largest":
        fits, too_large = 1, batch_size
        if plan(batch_size):
            return batch_size
        while too_large - fits > 1:
            middle = (fits + too_large) // 2
            fits, too_large = (middle, too_large) if plan(middle) else (fits, middle)
        return fits
    seconds = {}
    for size in (size for size in range(1, batch_size) if batch_size % size == 0):
        if (found := plan(size)) is None:
            break
        seconds[size] = found.estimate.step_seconds
    if found := plan(batch_size):
        seconds[batch_size] = found.estimate.step_seconds
    return min(seconds, key=seconds.__getitem__, default=1)
