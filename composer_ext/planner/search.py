"""From priced choices to one plan: the simplest of those that are nearly as fast as the fastest.

The fastest plan is often scattered. It recomputes blocks 1 to 3 and 7, and splits two blocks into finer FSDP units, to
gain a millisecond that the estimates can't vouch for. So plans made of a few runs of equal blocks are searched as well.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from composer_ext.planner.chain import NANOSECONDS, Chain
from composer_ext.planner.choices import Choice, Choices
from composer_ext.planner.solver import EXCLUDED, Integers, Runs, least_budget, path_cost, path_peak, solve

TOLERANCE = 0.01
"""The share of the fastest plan's estimated step time that a simpler plan may add."""
UNLIMITED = 2**60
_MOST_RUNS = 4

Restriction = Callable[[int, Choice], bool]


class Variant(NamedTuple):
    """What is chosen once for all blocks, and so makes a problem of its own for the solver."""

    share: float | None = None
    """torch.compile's activation_memory_budget."""
    reduces_early: bool = False
    """Whether the plan turns on `reduce_every_microbatch`."""
    offload_bytes: int = 0
    """The most that a block may offload."""


class Problem(NamedTuple):
    choices: Sequence[Sequence[Choice]]
    """For each block."""
    chain: Chain


class Candidate(NamedTuple):
    variant: Variant
    path: list[int]
    choices: list[Choice]
    seconds: float
    peak: int


class Search:
    """The first of `problems` is that of a run without a plan."""

    def __init__(self, available: Choices, problems: Mapping[Variant, Problem], plain_seconds: float) -> None:
        self.problems, self._available, self._plain_seconds = problems, available, plain_seconds
        self._choices = next(iter(problems.values())).choices

    def least(self) -> int:
        return min(least_budget(problem.chain.stages) for problem in self.problems.values())

    def fastest(self, limit: int) -> Candidate | None:
        best, below = None, np.inf
        for variant, problem in self.problems.items():
            if path := solve(problem.chain.stages, limit, below):
                best, below = self._candidate(variant, path), path_cost(problem.chain.stages, path)
        return best

    def simplest(self, limit: int, fastest: Candidate) -> Candidate | None:
        """The plan with the shortest settings, of those found that fit `limit` and are nearly as fast as `fastest`."""
        below = (fastest.seconds * (1 + TOLERANCE) - self._plain_seconds) * NANOSECONDS
        runs = {variant: Runs(problem.chain.stages, limit) for variant, problem in self.problems.items()}

        def with_runs(most: int, restrictions: Iterable[Restriction]) -> list[Candidate]:
            # What comes before the blocks and what follows them are a run each.
            paths = [
                (variant, runs[variant].cheapest(self._kinds(problem, allows), most + 2, below))
                for variant, problem in self.problems.items()
                if runs[variant].may_cost_less(below)
                for allows in restrictions
            ]
            return [self._candidate(variant, path) for variant, path in paths if path]

        tiers = self._tiers()
        found = with_runs(1, [allows for tier in tiers for allows in tier])
        longer = (with_runs(most, tier) for most in range(2, _MOST_RUNS + 1) for tier in tiers)
        found += next(filter(None, longer), [])
        if fastest.peak <= limit:
            found.append(fastest)
        return min(found, key=lambda each: (self._complexity(each), each.seconds), default=None)

    def settings(self, candidate: Candidate) -> dict[str, Any]:
        return self._available.settings(candidate.choices, candidate.variant.share)

    def _complexity(self, candidate: Candidate) -> int:
        return _terms(self.settings(candidate)) + 2 * candidate.variant.reduces_early

    def _candidate(self, variant: Variant, path: list[int]) -> Candidate:
        offered, chain = self.problems[variant]
        choices = [offered[index][chain.entries[index + 1][edge]] for index, edge in enumerate(path[1:-1])]
        seconds = self._plain_seconds + path_cost(chain.stages, path) / NANOSECONDS
        return Candidate(variant, path, choices, seconds, path_peak(chain.stages, path))

    def _tiers(self) -> list[list[Restriction]]:
        """Ever wider sets of choices: the sharding of a run without a plan, one cut into units, anything."""

        def unplanned(index: int, choice: Choice) -> bool:
            return choice.layout == self._choices[index][0].layout

        def keeps_nothing(index: int, choice: Choice) -> bool:
            return unplanned(index, choice) and choice.recompute.keep == "nothing"

        def whole_blocks(index: int, choice: Choice) -> bool:
            return keeps_nothing(index, choice) and choice.recompute.parts in ((), ("block",))

        def cut_into(units: tuple[str, ...]) -> Restriction:
            return lambda _, choice: choice.layout.units == units

        tiers: list[list[Restriction]] = [[whole_blocks, keeps_nothing, unplanned]]
        layouts = dict.fromkeys(choice.layout for choices in self._choices for choice in choices)
        if len(layouts) > 1:
            tiers += [[cut_into(units) for units in dict.fromkeys(layout.units for layout in layouts)]]
            tiers += [[lambda *_: True]]
        return tiers

    def _kinds(self, problem: Problem, allows: Restriction) -> list[Integers]:
        """For each stage and edge, a number that is equal where the settings would say the same of two blocks."""
        numbers: dict[Any, int] = {None: 0}
        blocks = [
            [
                numbers.setdefault(self._available.chosen(choice), len(numbers)) if allows(index, choice) else EXCLUDED
                for choice in choices
            ]
            for index, choices in enumerate(problem.choices)
        ]
        stages = zip([[0], *blocks, [0]], problem.chain.entries, strict=True)
        return [np.array(kinds)[entries] for kinds, entries in stages]


def _terms(settings: Any) -> int:
    """How much there is to read. A range counts twice, for its two numbers."""
    if isinstance(settings, dict):
        return sum(1 + _terms(value) for value in settings.values())
    if isinstance(settings, list):
        return sum(map(_terms, settings))
    return 2 if str(settings).startswith("range-") else 1
