"""The cheapest path through a chain of stages that never exceeds a memory budget. Exact, and knows nothing of models.

A path takes one edge from each stage. While a stage runs, memory is what earlier stages `kept` plus its own `need`.
The search walks from the last stage to the first. A partial path is a label, (state, need, cost), and is dropped when
another is no worse in both figures, or when a lower bound shows that it cannot beat a path already known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_BEAM = 64
_PRICES_A_ROUND, _ROUNDS = 12, 5
_BEST_PRICE = -_PRICES_A_ROUND // 2


EXCLUDED = -1
"""The kind of an edge that a path must not take."""


class Stage(NamedTuple):
    """Parallel arrays, one entry an edge. An edge can follow one whose `after` state is its `before` state."""

    before: Integers
    after: Integers
    cost: Integers
    kept: Integers
    need: Integers


def path_cost(stages: Sequence[Stage], path: Sequence[int]) -> int:
    return sum(int(stage.cost[edge]) for stage, edge in zip(stages, path, strict=True))


def path_peak(stages: Sequence[Stage], path: Sequence[int]) -> int:
    kept = np.cumsum([0, *(stage.kept[edge] for stage, edge in zip(stages, path, strict=True))])
    return int(max(below + stage.need[edge] for below, stage, edge in zip(kept[:-1], stages, path, strict=True)))


def least_budget(stages: Sequence[Stage]) -> int:
    return int(_least_needs(stages)[0].min())


def solve(stages: Sequence[Stage], budget: int, below: float = np.inf) -> list[int] | None:
    """The edge to take in each stage, or None when no path that fits costs less than `below`."""
    needs = _least_needs(stages)
    if needs[0].min() > budget:
        return None
    search = _Search(stages, budget, needs)
    if search.least_cost() >= below:
        return None
    good = search.run(beam=_BEAM)
    assert good is not None  # Every label that the beam holds can be completed.
    cost = path_cost(stages, good)
    return search.run(below=min(cost, below)) or (good if cost < below else None)


class Runs:
    """Finds paths that consist of few runs. A run is a stretch of stages whose edges are of one kind."""

    def __init__(self, stages: Sequence[Stage], budget: int) -> None:
        needs = _least_needs(stages)
        self._search = _Search(stages, budget, needs) if needs[0].min() <= budget else None

    def may_cost_less(self, cost: float) -> bool:
        return self._search is not None and self._search.least_cost() < cost

    def cheapest(self, kinds: Sequence[Integers], most: int, below: float) -> list[int] | None:
        """The cheapest path that fits, has at most `most` runs and costs less than `below`. `kinds` is by edge."""
        return self._search.run(below=below, kinds=kinds, most_runs=most) if self._search else None


def _least(states: Integers, values: Floats, count: int) -> Floats:
    result = np.full(count, np.inf)
    np.minimum.at(result, states, values)
    return result


def _least_needs(stages: Sequence[Stage]) -> list[Floats]:
    """For each boundary and state, the least memory in which the later stages can run."""
    count = 1 + max(int(max(stage.before.max(), stage.after.max())) for stage in stages)
    needs = [np.full(count, -np.inf)]
    for stage in reversed(stages):
        needs.append(_least(stage.before, np.maximum(stage.need, stage.kept + needs[-1][stage.after]), count))
    return needs[::-1]


class _Search:
    def __init__(self, stages: Sequence[Stage], budget: int, needs: list[Floats]) -> None:
        self.stages, self.budget, self.states = stages, budget, len(needs[0])
        # For each boundary and state, the least that the earlier stages can keep.
        self.least_kept = [np.zeros(self.states)]
        # The edges that lie on some path that fits, ordered by `after`.
        self.usable: list[Integers] = []
        for stage, later in zip(stages, needs[1:], strict=True):
            below = self.least_kept[-1][stage.before]
            edges = np.flatnonzero(below + np.maximum(stage.need, stage.kept + later[stage.after]) <= budget)
            self.usable.append(edges[np.argsort(stage.after[edges], kind="stable")])
            self.least_kept.append(_least(stage.after[edges], (below + stage.kept)[edges], self.states))
        self.prices, self.relaxed = self._price_memory(budget - needs[-2])

    def least_cost(self) -> float:
        """A lower bound for every path that fits."""
        last, edges = self.stages[-1], self.usable[-1]
        edges = edges[np.argsort(last.before[edges])]
        bounds = self._bound(len(self.stages) - 1, last.before[edges], self.budget - last.need[edges])
        return float((last.cost[edges] + bounds).min()) - 0.5

    def _relax(self, prices: Floats) -> Floats:
        """[boundary, state, price]: the least of cost + price × kept over the earlier stages."""
        result = np.full((len(self.stages), self.states, len(prices)), np.inf)
        result[0] = 0
        for index, (stage, edges) in enumerate(zip(self.stages[:-1], self.usable, strict=False)):
            totals = result[index, stage.before[edges]] + stage.cost[edges, None] + stage.kept[edges, None] * prices
            states, starts = np.unique(stage.after[edges], return_index=True)
            result[index + 1, states] = np.minimum.reduceat(totals, starts)
        return result

    def _price_memory(self, room: Floats) -> tuple[Floats, Floats]:
        """Any price for a byte gives a valid (Lagrangian) bound. Close in on the one that gives the tightest."""
        cost, kept = (max(1, *(np.ptp(getattr(stage, name)) for stage in self.stages)) for name in ("cost", "kept"))
        reached = np.isfinite(self.least_kept[-2])
        prices, relaxed = [np.zeros(1)], [self._relax(np.zeros(1))]
        centre, spread = cost / kept, 1e4
        for _ in range(_ROUNDS):
            prices.append(np.geomspace(centre / spread, centre * spread, _PRICES_A_ROUND))
            relaxed.append(self._relax(prices[-1]))
            bounds = (relaxed[-1][-1, reached] - room[reached, None] * prices[-1]).min(axis=0)
            centre, spread = prices[-1][bounds.argmax()], prices[-1][1] / prices[-1][0]
        return np.concatenate(prices), np.concatenate(relaxed, axis=2)

    def _bound(self, index: int, state: Integers, room: Integers) -> Floats:
        """The least that the earlier stages can cost, by the tightest price. `state` is sorted."""
        bound = np.empty(len(state))
        states, starts = np.unique(state, return_index=True)
        for each, span in zip(states, map(slice, starts, [*starts[1:], None]), strict=False):
            bound[span] = (self.relaxed[index, each, :, None] - self.prices[:, None] * room[span]).max(axis=0)
        return bound

    def _affordable(self, index: int, slack: float) -> Integers:
        """The usable edges, less those that would raise any label's bound by more than the `slack` that it has."""
        stage, edges = self.stages[index], self.usable[index]
        if slack == np.inf:
            return edges
        earlier, later = self.relaxed[index : index + 2, :, _BEST_PRICE]
        priced = stage.cost[edges] + stage.kept[edges] * self.prices[_BEST_PRICE]
        return edges[earlier[stage.before[edges]] + priced - later[stage.after[edges]] < slack]

    def run(
        self, beam: int | None = None, below: float = np.inf, kinds: Sequence[Integers] = (), most_runs: int = 0
    ) -> list[int] | None:
        """The cheapest path that costs less than `below`. With a `beam`, only a good one."""
        state = np.arange(self.states)
        need, cost = np.full(self.states, -(2**62)), np.zeros(self.states, np.int64)
        kind, runs = np.full(self.states, EXCLUDED), np.zeros(self.states, np.int64)
        slack, trail = np.full(1, np.inf), []
        for index in reversed(range(len(self.stages))):
            stage = self.stages[index]
            parent, edge = _extensions(state, stage.after, self._affordable(index, slack.max()))
            if kinds:
                kind, runs = kinds[index][edge], runs[parent] + (kinds[index][edge] != kind[parent])
                allowed = (kind != EXCLUDED) & (runs <= most_runs)
                parent, edge, kind, runs = parent[allowed], edge[allowed], kind[allowed], runs[allowed]
            state, cost = stage.before[edge], cost[parent] + stage.cost[edge]
            need = np.maximum(stage.need[edge], stage.kept[edge] + need[parent])
            # The best price alone drops most labels, before they are sorted and tried at every price.
            relaxed = self.relaxed[index, :, _BEST_PRICE][state] - (self.budget - need) * self.prices[_BEST_PRICE]
            slack = below - cost - relaxed
            live = np.flatnonzero((need + self.least_kept[index][state] <= self.budget) & (slack > 0.5))
            group = state[live]
            if kinds:  # Only labels that can go on in the same ways may be compared.
                group = (group * (kind.max(initial=0) + 1) + kind[live]) * (most_runs + 1) + runs[live]
                group = np.unique(group, return_inverse=True)[1]
            live = live[_undominated(group, need[live], cost[live], edge[live])]
            bound = cost[live] + self._bound(index, state[live], self.budget - need[live])
            # Costs are whole numbers, so half a unit absorbs the bound's rounding.
            live = live[np.argsort(bound, kind="stable")[:beam] if beam else bound < below - 0.5]
            if not len(live):
                return None
            state, need, cost, slack = state[live], need[live], cost[live], slack[live]
            if kinds:
                kind, runs = kind[live], runs[live]
            trail.append((parent[live], edge[live]))
        label, path = int(np.lexsort((need, cost))[0]), []
        for parent, edge in reversed(trail):
            path.append(int(edge[label]))
            label = int(parent[label])
        return path


def _extensions(state: Integers, after: Integers, edges: Integers) -> tuple[Integers, Integers]:
    """Every pair of a label and an edge that leads to its state."""
    starts, stops = (np.searchsorted(after[edges], state, side) for side in ("left", "right"))  # type: ignore[call-overload]
    counts = stops - starts
    parent = np.repeat(np.arange(len(state)), counts)
    return parent, edges[np.arange(len(parent)) + (stops - np.cumsum(counts))[parent]]


def _undominated(state: Integers, need: Integers, cost: Integers, edge: Integers) -> Integers:
    """Ties go to the lowest edge, which keeps equal choices next to each other in the path."""
    order = np.lexsort((cost * (edge.max(initial=0) + 1) + edge, need + state * (2 * np.abs(need).max(initial=0) + 1)))
    # Each state's costs are moved below all earlier ones, so that one running minimum serves every state.
    shifted = cost[order] - state[order] * (2 * np.abs(cost).max(initial=0) + 1)
    return order[np.diff(np.minimum.accumulate(shifted), prepend=2**62) < 0]
