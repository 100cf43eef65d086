"""Trace, price, solve, and confirm the answer by a trace of the whole model."""

import time
from collections.abc import Hashable, Iterable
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
from composer_ext.planner.search import UNLIMITED, Candidate, Search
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
        self._available = available = Choices(tracer.model, tracer.blocks, options, job.sharding, tracer.fused)
        self._choices = [available.choices(index) for index in range(len(names))]
        self._layouts = [available.layouts(index) for index in range(len(names))]
        by_block = zip(names, self._layouts, strict=True)
        self._marked = {name + unit for name, layouts in by_block for layout in layouts for unit in layout.units}
        self._unplanned_units = {
            name + unit: layouts[0].reshards
            for name, layouts in zip(names, self._layouts, strict=True)
            for unit in layouts[0].units
        }
        self._timelines: dict[Hashable, Any] = {}
        self._eager = self._with({"targets": "none"}).updated({"compile": False})
        self._plain = self._whole(self._eager, self._unplanned_units)
        starts = [item.name for item in self._plain if isinstance(item, Mark) and item.event == "forward_start"]
        if [name for name in starts if name in tracer.blocks] != names:
            raise untraceable("Its blocks do not run once each, in order.")
        self._estimator = Estimator(job, options, tracer, self._plain)

    def plan(self, budget: int) -> Plan:
        """The simplest plan that fits `budget` with its reserve, of those within 1% of the fastest that does."""
        allowed = limit = self.job.hardware.without_reserve(budget)
        if (plan := self._plan_without_recompute(allowed)) and plan.estimate.peak <= allowed:
            return plan
        search = self.search
        while True:
            started = time.perf_counter()
            least = search.least()
            fastest = search.fastest(max(limit, least))
            assert fastest is not None
            chosen = search.simplest(max(limit, least), fastest) or fastest
            plan = self._confirmed(search, chosen, time.perf_counter() - started)
            if plan.estimate.peak <= allowed:
                return plan
            if limit <= least:
                raise over_budget(self.job, self.options, budget, plan.estimate)
            # The stages' sum was short of the whole trace. Ask again for that much less.
            limit = chosen.peak - (plan.estimate.peak - allowed)

    def _plan_without_recompute(self, limit: int) -> Plan | None:
        """Recomputing never saves time. So if the best sharding without it fits, no way to recompute need be traced."""
        menus = [[choice for choice in choices if not choice.recompute.parts] for choices in self._choices]
        if not all(menus):
            return None
        search = self._search(menus, self._available.shares()[:1])
        started = time.perf_counter()
        fastest = search.fastest(UNLIMITED)
        chosen = fastest and search.simplest(limit, fastest)
        if chosen is None or "fsdp_units" in search.settings(chosen):  # A little recompute may be simpler than those.
            return None
        return self._confirmed(search, chosen, time.perf_counter() - started)

    def _confirmed(self, search: Search, candidate: Candidate, solve_seconds: float) -> Plan:
        settings = search.settings(candidate)
        rows = self._rows(search.chains[candidate.share], candidate.path, candidate.choices)
        return Plan(settings, self.estimate(self.options.with_defaults(settings)), rows, solve_seconds)

    def estimate(self, options: Options) -> Estimate:
        """From a trace of the whole model under exactly these options."""
        units = self._available.units(options)
        estimate = self._estimator.estimate(self._whole(options, units), units)
        if options.fp8.abilities.is_fp8 and (options.fp8.start != "0ba" or options.fp8.stop):
            without_fp8 = self._estimator.estimate(self._whole(options, units, in_fp8=False), units)
            if without_fp8.peak > estimate.peak:  # The steps outside the schedule must fit too.
                return replace(estimate, by_kind=without_fp8.by_kind)
        return estimate

    def without_a_plan(self, targets: str) -> Estimate:
        """With `all` or `none` of the blocks checkpointed, and the sharding that was given."""
        return self.estimate(self._with({"targets": targets}))

    def least(self) -> int:
        return self.search.least()

    def frontier(self, points: int) -> list[tuple[int, float]]:
        """The peak and step time of the fastest plans, from the least memory to where more stops helping."""
        least, roomy = self.least(), self.search.fastest(UNLIMITED)
        assert roomy is not None
        limits = (least + (roomy.peak - least) * step // (points - 1) for step in range(points))
        return sorted({(found.peak, found.seconds) for found in map(self.search.fastest, limits) if found})

    @cached_property
    def search(self) -> Search:
        """Among all choices."""
        runnable = {first: [c for c in self._choices[first] if self._runs(first, c)] for first in {*self._firsts}}
        return self._search([runnable[first] for first in self._firsts], self._available.shares())

    def _search(self, menus: list[list[Choice]], shares: list[float | None]) -> Search:
        """All blocks share one value of activation_memory_budget, so each value is a problem of its own."""
        units = self._estimator.weights.units(self._unplanned_units)
        head, *blocks, tail = stretches(self._plain, self._names)
        ends = [Link([entry], entry, *stretch) for stretch in (head, tail) for entry in [Entry(*stretch, units)]]
        plain = {
            first: self._entry(first, Choice(Recompute(), self._layouts[first][0]), self._eager)
            for first in {*self._firsts}
        }
        chains = {}
        for share in shares:
            entries = {i: [self._entry(i, choice, self._only(i, choice, share)) for choice in menus[i]] for i in plain}
            links = [Link(entries[i], plain[i], *stretch) for i, stretch in zip(self._firsts, blocks, strict=True)]
            chains[share] = Chain(self._estimator, [ends[0], *links, ends[1]], units)
        return Search(self._available, menus, chains, self._estimator.compute_seconds(self._plain))

    @cached_property
    def _firsts(self) -> list[int]:
        """For each block, the first that did the same work and has the same choices. Only that one is traced."""
        _, *blocks, _ = stretches(self._plain, self._names)
        kinds = [self._kind(index, forward) for index, (forward, _) in enumerate(blocks)]
        return [kinds.index(kind) for kind in kinds]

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

    def _whole(self, options: Options, units: Iterable[str], in_fp8: bool = True) -> Timeline:
        inner = tuple(unit for unit in units if unit not in self._tracer.blocks)
        if (key := (in_fp8, inner, _traced_part(options))) not in self._timelines:
            self._timelines[key] = self._tracer.whole(options, inner, in_fp8)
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
    """Sharding is not traced, only marked, so plans that differ in nothing but resharding share a timeline."""
    return options.checkpoint.model_dump_json(), options.compile_keywords is None
