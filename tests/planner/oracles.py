"""Two independent ways to solve what the planner's solver solves."""

from itertools import groupby, product

import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import block_array, csr_array

from composer_ext.planner.solver import Stage


def brute_force(stages, budget):
    """The least cost of any path that fits, or None."""

    def costs(index, state, kept):
        if index == len(stages):
            yield 0
            return
        for before, after, cost, keeps, need in zip(*(column.tolist() for column in stages[index]), strict=True):
            if state in (None, before) and kept + need <= budget:
                yield from (cost + rest for rest in costs(index + 1, after, kept + keeps))

    return min(costs(0, None, 0), default=None)


def brute_force_in_runs(stages, budget, kinds, most):
    """The same among paths that take no excluded edge and change their kind fewer than `most` times."""
    costs = []
    for path in product(*(np.flatnonzero(kind >= 0).tolist() for kind in kinds)):
        if len(list(groupby(kind[edge] for kind, edge in zip(kinds, path, strict=True)))) <= most:
            alone = [Stage(*(column[[edge]] for column in stage)) for stage, edge in zip(stages, path, strict=True)]
            costs.append(brute_force(alone, budget))
    return min((cost for cost in costs if cost is not None), default=None)


def highs(stages, budget, seconds=60):
    """HiGHS's best path (or None), and whether it proved that answer. A binary an edge, and a running sum a stage."""
    count, states = len(stages), 1 + max(max(stage.before.max(), stage.after.max()) for stage in stages)
    # Bytes and nanoseconds are too large for HiGHS's tolerances.
    byte, tick = (max(1, max(getattr(stage, name).max() for stage in stages) / 1e4) for name in ("need", "cost"))
    rows, lows, tops = [], [], []

    def constrain(terms, low, top):
        rows.append([csr_array(np.atleast_2d(terms[key])) if key in terms else None for key in range(count + 1)])
        height = np.atleast_2d(next(iter(terms.values()))).shape[0]
        lows.extend([low] * height)
        tops.extend([top] * height)

    def members(column):
        return (column == np.arange(states)[:, None]).astype(float)

    below = np.eye(count + 1)
    constrain({count: below[0]}, 0, 0)
    for index, stage in enumerate(stages):
        constrain({index: np.ones(len(stage.cost))}, 1, 1)
        constrain({index: stage.need / byte, count: below[index]}, -np.inf, budget / byte)
        constrain({index: stage.kept / byte, count: below[index] - below[index + 1]}, 0, 0)
        if index:
            constrain({index - 1: members(stages[index - 1].after), index: -members(stage.before)}, 0, 0)
    cost = np.concatenate([*(stage.cost / tick for stage in stages), np.zeros(count + 1)])
    binary = np.arange(len(cost)) < len(cost) - count - 1
    result = milp(
        cost,
        constraints=LinearConstraint(block_array(rows), lows, tops),
        integrality=binary,
        bounds=(np.where(binary, 0, -np.inf), np.where(binary, 1, np.inf)),
        options={"time_limit": seconds, "mip_rel_gap": 0},
    )
    proved = result.status in (0, 2)
    if result.x is None:
        return None, proved
    picks = np.split(result.x, np.cumsum([len(stage.cost) for stage in stages]))[:-1]
    return [int(pick.argmax()) for pick in picks], proved
