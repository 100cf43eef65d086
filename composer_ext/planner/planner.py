"""Trace, price, solve, and confirm the answer by a trace of the whole model."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from composer_ext.core.options import Options
from composer_ext.errors import ComposerExtError
from composer_ext.planner.advice import over_budget
from composer_ext.planner.chain import NANOSECONDS, Chain, Entry, Link
from composer_ext.planner.choices import Choice, Choices, Recompute, checkpoint_settings
from composer_ext.planner.estimate import Estimate, Estimator
from composer_ext.planner.fakes import untraceable
from composer_ext.planner.solver import least_budget, path_cost, path_peak, solve
from composer_ext.planner.timeline import ROOT, Mark, Timeline, Work, inside, stretches
from composer_ext.planner.tracer import Tracer
from composer_ext.planner.workload import Workload


class Row(NamedTuple):
    """One stage of a plan."""

    name: str
    choice: Choice | None
    kept: int
    peak: int
    added_seconds: float


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    """What the plan adds to the given fp8_ckpt settings."""
    estimate: Estimate
    rows: list[Row]
    solve_seconds: float


class Planner:
    def __init__(self, job: Workload, options: Options) -> None:
        self.job, self.options = job, options
        self._tracer = tracer = Tracer(job, options)
        self._names = names = [*tracer.blocks]
        self._available = available = Choices(tracer.model, tracer.blocks, options, job.sharding)
        self._choices = [available.choices(index) for index in range(len(names))]
        self._layouts = [available.layouts(index) for index in range(len(names))]
        by_block = zip(names, self._layouts, strict=True)
        self._marked = {name + unit for name, layouts in by_block for layout in layouts for unit in layout.units}
        self._timelines: dict[Hashable, Any] = {}
        self._eager = self._with({"targets": "none"}).updated({"compile": False})
        self._plain = self._whole(self._eager)
        starts = [item.name for item in self._plain if isinstance(item, Mark) and item.event == "forward_start"]
        if [name for name in starts if name in tracer.blocks] != names:
            raise untraceable("Its blocks do not run once each, in order.")
        self._estimator = Estimator(job, options, tracer, self._plain)

    def plan(self, budget: int) -> Plan:
        """The fastest plan whose peak and reserve fit `budget`."""
        allowed = limit = self.job.hardware.without_reserve(budget)
        chains, solving = self.chains, 0.0
        while True:
            started = time.perf_counter()
            found = self._solve(limit)
            least = found is None
            share, path = found or self._solve(self.least()) or (None, [])
            solving += time.perf_counter() - started
            choices = [self._choices[i][chains[share].entries[i + 1][edge]] for i, edge in enumerate(path[1:-1])]
            settings = self._available.settings(choices, share)
            estimate = self.estimate(self.options.with_defaults(settings))
            if estimate.peak <= allowed:
                return Plan(settings, estimate, self._rows(chains[share], path, choices), solving)
            if least:
                raise over_budget(self.job, self.options, budget, estimate)
            # The stages' sum was short of the whole trace. Ask again for that much less.
            limit = path_peak(chains[share].stages, path) - (estimate.peak - allowed)

    def estimate(self, options: Options) -> Estimate:
        """From a trace of the whole model under exactly these options."""
        units = self._available.units(options)
        estimate = self._estimator.estimate(self._whole(options), units)
        if options.fp8.abilities.is_fp8 and (options.fp8.start != "0ba" or options.fp8.stop):
            without_fp8 = self._estimator.estimate(self._whole(options, in_fp8=False), units)
            if without_fp8.peak > estimate.peak:  # The steps outside the schedule must fit too.
                return replace(estimate, by_kind=without_fp8.by_kind)
        return estimate

    def without_a_plan(self, targets: str) -> Estimate:
        """With `all` or `none` of the blocks checkpointed, and the sharding that was given."""
        return self.estimate(self._with({"targets": targets}))

    def least(self) -> int:
        return min(least_budget(chain.stages) for chain in self.chains.values())

    def frontier(self, points: int) -> list[tuple[int, float]]:
        """The peak and step time of the best plans, from the least memory to where more stops helping."""
        least, plain = self.least(), self._estimator.compute_seconds(self._plain)
        share, path = self._solve(2**60) or (None, [])
        most = path_peak(self.chains[share].stages, path)
        found = filter(None, (self._solve(least + (most - least) * step // (points - 1)) for step in range(points)))
        paths = [(self.chains[share].stages, path) for share, path in found]
        return sorted({(path_peak(*path), plain + path_cost(*path) / NANOSECONDS) for path in paths})

    @cached_property
    def chains(self) -> dict[float | None, Chain]:
        """The solver's problem for each value of activation_memory_budget, which all blocks share."""
        reshards = {
            name + unit: layouts[0].reshards
            for name, layouts in zip(self._names, self._layouts, strict=True)
            for unit in layouts[0].units
        }
        units = self._estimator.weights.units(reshards)
        head, *blocks, tail = stretches(self._plain, self._names)
        ends = [Link([entry], entry, *stretch) for stretch in (head, tail) for entry in [Entry(*stretch, units)]]
        # Blocks that did the same work and have the same menu are traced and priced once.
        kinds = [self._kind(index, stretch[0]) for index, stretch in enumerate(blocks)]
        firsts = [kinds.index(kind) for kind in kinds]
        plain = {
            index: self._entry(index, Choice(Recompute(), self._layouts[index][0]), self._eager) for index in {*firsts}
        }
        for index in plain:
            runnable = [choice for choice in self._choices[index] if self._runs(index, choice)]
            self._choices = [
                runnable if first == index else own for first, own in zip(firsts, self._choices, strict=True)
            ]
        chains = {}
        for share in self._available.shares():
            entries = {index: self._entries(index, share) for index in plain}
            links = [
                Link(entries[first], plain[first], *stretch) for first, stretch in zip(firsts, blocks, strict=True)
            ]
            chains[share] = Chain(self._estimator, [ends[0], *links, ends[1]], units)
        return chains

    def _solve(self, limit: int) -> tuple[float | None, list[int]] | None:
        paths = [(share, path) for share, chain in self.chains.items() if (path := solve(chain.stages, limit))]
        return min(paths, key=lambda item: path_cost(self.chains[item[0]].stages, item[1]), default=None)

    def _kind(self, index: int, forward: Timeline) -> Hashable:
        block = self._tracer.blocks[self._names[index]]
        end = forward.index(Mark("forward_end", self._names[index]))
        weights = [(name, p.shape, p.dtype, p.requires_grad) for name, p in block.named_parameters()]
        return type(block), *weights, *self._choices[index], *(item for item in forward[:end] if isinstance(item, Work))

    def _runs(self, index: int, choice: Choice) -> bool:
        """Keeping outputs is refused in a block that does not compile into one graph, which only a trace shows."""
        if choice.recompute.keep == "nothing" or "keep" in self.options.checkpoint.model_fields_set:
            return True
        try:
            self._entry(index, choice, self._only(index, choice, None))
        except ComposerExtError:
            return False
        return True

    def _only(self, index: int, choice: Choice, share: float | None) -> Options:
        return self._with(checkpoint_settings({index: choice.recompute}, len(self._names), share))

    def _entries(self, index: int, share: float | None) -> list[Entry]:
        return [self._entry(index, choice, self._only(index, choice, share)) for choice in self._choices[index]]

    def _entry(self, index: int, choice: Choice, options: Options) -> Entry:
        name = self._names[index]
        if (key := (name, _traced_part(options))) not in self._timelines:
            self._timelines[key] = self._tracer.block(name, options, (m for m in self._marked if inside(m, name)))
        units = self._estimator.weights.units(
            {name + unit: choice.layout.reshards for unit in choice.layout.units}, name
        )
        units.pop(ROOT, None)
        forward, backward = self._timelines[key]
        return Entry(forward, backward, units, self._layouts[index].index(choice.layout))

    def _whole(self, options: Options, in_fp8: bool = True) -> Timeline:
        if (key := (in_fp8, _traced_part(options))) not in self._timelines:
            self._timelines[key] = self._tracer.whole(options, self._marked, in_fp8)
        return self._timelines[key]

    def _with(self, checkpoint: dict[str, Any]) -> Options:
        """The options with this in place of what they say to recompute."""
        offload = self.options.checkpoint.offload and checkpoint["targets"] != "none"
        blank = {"keep": "nothing", "activation_memory_budget": None, "offload": offload}
        return self.options.updated({"checkpoint": blank | checkpoint})

    def _rows(self, chain: Chain, path: list[int], choices: list[Choice]) -> list[Row]:
        rows, below = [], 0
        labels = zip(["before the blocks", *self._names, "after the blocks"], [None, *choices, None], strict=True)
        for (name, choice), stage, edge in zip(labels, chain.stages, path, strict=True):
            kept = int(stage.kept[edge])
            rows.append(Row(name, choice, kept, below + int(stage.need[edge]), int(stage.cost[edge]) / NANOSECONDS))
            below += kept
        return rows


def _traced_part(options: Options) -> Hashable:
    """Sharding is not traced, so plans that differ only there share a timeline."""
    return options.checkpoint.model_dump_json(), options.compile_keywords is None
