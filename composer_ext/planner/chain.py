"""The choices as the solver's stages: what comes before the blocks, each block, and the loss.

A block's memory and waiting depend on its neighbours' units, which FSDP gathers and scatters meanwhile. So the
solver's state between two stages is the pair of their layouts, and a stage has an edge for each choice between each
pair of neighbours. Each edge is replayed on its own. What else is alive meanwhile, such as other blocks' gradients,
is the same for all choices, and is read off one replay of the whole model.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from composer_ext.planner.estimate import Estimator
from composer_ext.planner.replay import Phase, Replay, phases
from composer_ext.planner.solver import Stage
from composer_ext.planner.timeline import ROOT, Mark, Timeline, seconds
from composer_ext.planner.units import Unit

NANOSECONDS = 1e9
_MOST_LAYOUTS = 8


@dataclass(frozen=True, eq=False)
class Entry:
    """One way to run one stage."""

    forward: Timeline
    backward: Timeline
    units: Mapping[str, Unit]
    layout: int = 0

    def unit_at(self, event: str, position: int) -> Unit | None:
        names = [item.name for item in self.forward if isinstance(item, Mark) and item.event == event]
        units = [self.units[name] for name in names if name in self.units and name != ROOT]
        return units[position] if units else None

    def as_earlier(self) -> Unit | None:
        """The unit that the next stage meets. Renamed, since equal blocks share one entry and so its names."""
        unit = self.unit_at("forward_end", -1) or self.units.get(ROOT)
        return unit and unit._replace(name="earlier")

    def as_later(self) -> Unit | None:
        unit = self.unit_at("forward_start", 0)
        return unit and unit._replace(name="later", reshards=False)


class Link(NamedTuple):
    """A stage before it is priced."""

    entries: Sequence[Entry]
    plain: Entry
    """Its entry in the plain trace."""
    forward: Timeline
    backward: Timeline
    """Its stretches of the plain trace."""


class _Played(NamedTuple):
    exposed: float
    kept: int
    # For each phase, of the forward and of the backward.
    starts: list[int]
    peaks: list[int]


class Chain(NamedTuple):
    stages: list[Stage]
    entries: list[list[int]]
    """For each stage and edge, the index of its entry."""


class Pricer:
    """Makes chains for one job. They share the replays of the entries that they have in common."""

    def __init__(self, estimator: Estimator, plain_units: Mapping[str, Unit]) -> None:
        self._estimator, self._job, self._plain_units = estimator, estimator.job, plain_units
        self._played: dict[Hashable, _Played] = {}
        self._plain_levels: tuple[np.ndarray, int] | None = None

    def chain(self, links: Sequence[Link], in_transit: int = 0) -> Chain:
        """`in_transit` is the room that offloading takes, from the second block's forward to its backward."""
        levels, at_step = self._plain_levels = self._plain_levels or self._levels(links, self._plain_units)
        chain = Chain([], [])
        tables: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        below = 0
        for index, link in enumerate(links):
            earlier, later = links[max(index - 1, 0) : index], links[index + 1 : index + 2]
            key = tuple(id(near.entries) for near in (*earlier, link, *later))
            if key not in tables:
                tables[key] = self._table(link, earlier, later)
            columns, peaks = tables[key]
            plain = self._play(
                link.plain,
                earlier[0].plain.as_earlier() if earlier else None,
                later[0].plain.as_later() if later else None,
            )
            need = (peaks + levels[index] - below - plain.starts).max(axis=1)
            before, after, cost, kept, entries = columns.T
            if index == 0:
                need = np.maximum(need, at_step)
            elif index > 1:
                need = need + in_transit
            chain.stages.append(Stage(before, after, cost, kept, need))
            chain.entries.append(entries.tolist())
            below += plain.kept
        return chain

    def _levels(self, links: Sequence[Link], units: Mapping[str, Unit]) -> tuple[np.ndarray, int]:
        """In the plain run: memory as each stage's forward and backward start in each phase, and in the step."""
        levels: list[list[int]] = [[] for _ in links]
        forward = [(index, link.forward) for index, link in enumerate(links)]
        backward = [(index, link.backward) for index, link in enumerate(links)]
        for replay in self._estimator.microbatches(units):
            for index, stretch in forward + backward[::-1]:
                levels[index].append(replay.total)
                replay.run(stretch)
        return np.array(levels), sum(self._estimator.at_step(replay).values())

    def _table(self, link: Link, earlier: Sequence[Link], later: Sequence[Link]) -> tuple[np.ndarray, np.ndarray]:
        befores = {entry.layout: entry.as_earlier() for near in earlier for entry in near.entries} or {0: None}
        afters = {entry.layout: entry.as_later() for near in later for entry in near.entries} or {0: None}
        rows, peaks = [], []
        for (number, entry), before, after in product(enumerate(link.entries), befores, afters):
            played = self._play(entry, befores[before], afters[after])
            extra = seconds(entry.forward + entry.backward) - seconds(link.plain.forward + link.plain.backward)
            # The added nanoseconds settle ties in favour of the plainer layout.
            cost = round((extra * self._job.microbatches + played.exposed) * NANOSECONDS) + entry.layout
            states = before * _MOST_LAYOUTS + entry.layout, entry.layout * _MOST_LAYOUTS + after
            rows.append((*states, cost, played.kept, number))
            peaks.append(played.peaks)
        return np.array(rows, np.int64), np.array(peaks, np.int64)

    def _play(self, entry: Entry, earlier: Unit | None, later: Unit | None) -> _Played:
        if (key := (entry, earlier, later)) not in self._played:
            counts = phases(self._job.microbatches)
            runs = [self._play_phase(entry, earlier, later, phase) for phase in counts]
            self._played[key] = _Played(
                sum(run.exposed * count for run, count in zip(runs, counts.values(), strict=True)),
                runs[0].kept,
                [start for run in runs for start in run.starts],
                [peak for run in runs for peak in run.peaks],
            )
        return self._played[key]

    def _play_phase(self, entry: Entry, earlier: Unit | None, later: Unit | None, phase: Phase) -> _Played:
        """A stage pays for the communication that it should hide, which is mostly its neighbours'."""
        replay = Replay(self._job, self._estimator.weights, entry.units, phase)
        first, last = entry.unit_at("forward_start", 0), entry.unit_at("forward_end", -1)
        replay.carried, replay.last_ended, replay.paid_for = self._estimator.carried, earlier, first
        if earlier:
            replay.gathered.add(ROOT)
            replay.hold("gather", earlier.gathered)
        forward_start = replay.total
        replay.run(entry.forward)
        replay.wait(later.gather_seconds if later else 0)
        replay.hold("gather", 0)
        kept, forward_peak = replay.total, replay.peak

        if later and replay.reduces:
            replay.scattering(later)
        replay.paid_for = last
        replay.prefetch(last)
        if last is None:
            replay.wait()
        backward_start = replay.peak = replay.total
        replay.paid_for = None
        replay.run(entry.backward)
        replay.wait()
        return _Played(replay.exposed, kept, [forward_start, backward_start], [forward_peak, replay.peak])
