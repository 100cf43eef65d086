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


class Candidate(NamedTuple):
    share: float | None
    path: list[int]
    choices: list[Choice]
    seconds: float
    peak: int


class Search:
    """`menus` has each block's choices, and `chains` their prices for each value of activation_memory_budget."""

    def __init__(
        self,
        available: Choices,
        menus: Sequence[Sequence[Choice]],
        chains: Mapping[float | None, Chain],
        plain_seconds: float,
    ) -> None:
        self.chains, self._available, self._menus, self._plain_seconds = chains, available, menus, plain_seconds

    def least(self) -> int:
        return min(least_budget(chain.stages) for chain in self.chains.values())

    def fastest(self, limit: int) -> Candidate | None:
        paths = {share: solve(chain.stages, limit) for share, chain in self.chains.items()}
        found = [self._candidate(share, path) for share, path in paths.items() if path]
        return min(found, key=lambda candidate: candidate.seconds, default=None)

    def simplest(self, limit: int, fastest: Candidate) -> Candidate | None:
        """The plan with the shortest settings, of those found that fit `limit` and are nearly as fast as `fastest`."""
        below = (fastest.seconds * (1 + TOLERANCE) - self._plain_seconds) * NANOSECONDS
        runs = {share: Runs(chain.stages, limit) for share, chain in self.chains.items()}

        def with_runs(most: int, restrictions: Iterable[Restriction]) -> list[Candidate]:
            # What comes before the blocks and what follows them are a run each.
            paths = [
                (share, runs[share].cheapest(self._kinds(chain, allows), most + 2, below))
                for allows in restrictions
                for share, chain in self.chains.items()
            ]
            return [self._candidate(share, path) for share, path in paths if path]

        tiers = self._tiers()
        found = with_runs(1, [allows for tier in tiers for allows in tier])
        longer = (with_runs(most, tier) for most in range(2, _MOST_RUNS + 1) for tier in tiers)
        found += next(filter(None, longer), [])
        if fastest.peak <= limit:
            found.append(fastest)
        return min(found, key=lambda each: (_terms(self.settings(each)), each.seconds), default=None)

    def settings(self, candidate: Candidate) -> dict[str, Any]:
        return self._available.settings(candidate.choices, candidate.share)

    def _candidate(self, share: float | None, path: list[int]) -> Candidate:
        chain = self.chains[share]
        choices = [self._menus[index][chain.entries[index + 1][edge]] for index, edge in enumerate(path[1:-1])]
        seconds = self._plain_seconds + path_cost(chain.stages, path) / NANOSECONDS
        return Candidate(share, path, choices, seconds, path_peak(chain.stages, path))

    def _tiers(self) -> list[list[Restriction]]:
        """Ever wider parts of the menus: the sharding of a run without a plan, one cut into units, anything."""

        def unplanned(index: int, choice: Choice) -> bool:
            return choice.layout == self._menus[index][0].layout

        def keeps_nothing(index: int, choice: Choice) -> bool:
            return unplanned(index, choice) and choice.recompute.keep == "nothing"

        def whole_blocks(index: int, choice: Choice) -> bool:
            return keeps_nothing(index, choice) and choice.recompute.parts in ((), ("block",))

        def cut_into(units: tuple[str, ...]) -> Restriction:
            return lambda _, choice: choice.layout.units == units

        tiers: list[list[Restriction]] = [[whole_blocks, keeps_nothing, unplanned]]
        layouts = dict.fromkeys(choice.layout for menu in self._menus for choice in menu)
        if len(layouts) > 1:
            tiers += [[cut_into(units) for units in dict.fromkeys(layout.units for layout in layouts)]]
            tiers += [[lambda *_: True]]
        return tiers

    def _kinds(self, chain: Chain, allows: Restriction) -> list[Integers]:
        """For each stage and edge, a number that is equal where the settings would say the same of two blocks."""
        numbers: dict[Any, int] = {None: 0}
        blocks = [
            [
                numbers.setdefault(self._available.chosen(choice), len(numbers)) if allows(index, choice) else EXCLUDED
                for choice in menu
            ]
            for index, menu in enumerate(self._menus)
        ]
        return [np.array(kinds)[entries] for kinds, entries in zip([[0], *blocks, [0]], chain.entries, strict=True)]


def _terms(settings: Any) -> int:
    """How much there is to read. A range counts twice, for its two numbers."""
    if isinstance(settings, dict):
        return sum(1 + _terms(value) for value in settings.values())
    if isinstance(settings, list):
        return sum(map(_terms, settings))
    return 2 if str(settings).startswith("range-") else 1
