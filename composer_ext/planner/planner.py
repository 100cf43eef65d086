"""Trace, price, solve, and confirm the answer by a trace of the whole model."""

import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from composer_ext.core.options import Options
from composer_ext.core.recompute.regions import choose_regions
from composer_ext.errors import ComposerExtError
from composer_ext.planner.advice import over_budget
from composer_ext.planner.chain import NANOSECONDS, Chain, Entry, Link, Pricer
from composer_ext.planner.choices import Choice, Choices, Recompute, checkpoint_settings
from composer_ext.planner.estimate import Estimate, Estimator
from composer_ext.planner.fakes import untraceable
from composer_ext.planner.offload import kept_by, offloaded_alone, with_offload
from composer_ext.planner.search import UNLIMITED, Candidate, Problem, Search, Variant
from composer_ext.planner.timeline import ROOT, Mark, Timeline, Work, inside, stretches, with_blocks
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
    reduces_early: bool
    """Whether it turns on `fsdp_config.reduce_every_microbatch`."""
    estimate: Estimate
    rows: list[Row]
    solve_seconds: float


class Planner:
    def __init__(self, job: Workload, options: Options) -> None:
        self.job, self.options = job, options
        self._tracer = tracer = Tracer(job, options)
        self._names = names = [*tracer.blocks]
        self._available = available = Choices(tracer.model, tracer.blocks, options, job, tracer.fused)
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
        self._estimator = estimator = Estimator(job, options, tracer, self._plain)
        # By whether gradients are reduced early.
        self._estimators = {False: estimator}
        if job.sharding and job.sharding.may_reduce_early:
            self._estimators[True] = estimator.reducing_early()
        self._units = estimator.weights.units(self._unplanned_units)
        self._pricers = {early: Pricer(each, self._units) for early, each in self._estimators.items()}
        self._plans: dict[int, Plan] = {}
        self._entries: dict[Hashable, Entry] = {}

    def plan(self, budget: int) -> Plan:
        """The simplest plan that fits `budget` with its reserve, of those within 1% of the fastest that does."""
        if budget not in self._plans:
            self._plans[budget] = self._plan(budget)
        return self._plans[budget]

    def _plan(self, budget: int) -> Plan:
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
        offered = [[choice for choice in choices if not choice.recompute.parts] for choices in self._choices]
        if not all(offered):
            return None
        search = self._search({Variant(self._available.shares()[0]): offered})
        started = time.perf_counter()
        fastest = search.fastest(UNLIMITED)
        chosen = fastest and search.simplest(limit, fastest)
        if chosen is None or "fsdp_units" in search.settings(chosen):  # A little recompute may be simpler than those.
            return None
        return self._confirmed(search, chosen, time.perf_counter() - started)

    def _confirmed(self, search: Search, candidate: Candidate, solve_seconds: float) -> Plan:
        settings = search.settings(candidate)
        rows = self._rows(search.problems[candidate.variant].chain, candidate.path, candidate.choices)
        early = candidate.variant.reduces_early
        return Plan(settings, early, self.estimate(self.options.with_defaults(settings), early), rows, solve_seconds)

    def estimate(self, options: Options, reduces_early: bool = False, quick: bool = False) -> Estimate:
        """From a trace of the whole model under exactly these options or, if `quick`, of each distinct block."""
        units = self._available.units(options)
        # On a CPU, moving to the host frees nothing.
        regions = choose_regions(self._tracer.blocks, options.checkpoint) if self.job.hardware.cuda else []
        offloaded = [self._names[region.block_index] for region in regions if region.offload and region.part == "block"]

        def traced(in_fp8: bool) -> Estimate:
            timeline = self._assembled(options, units) if quick and in_fp8 else self._whole(options, units, in_fp8)
            timeline, host_bytes = with_offload(timeline, offloaded, self.job.hardware)
            return replace(self._estimators[reduces_early].estimate(timeline, units), host_bytes=host_bytes)

        estimate = traced(in_fp8=True)
        if options.fp8.abilities.is_fp8 and (options.fp8.start != "0ba" or options.fp8.stop):
            without_fp8 = traced(in_fp8=False)
            if without_fp8.peak > estimate.peak:  # The steps outside the schedule must fit too.
                return replace(estimate, by_kind=without_fp8.by_kind)
        return estimate

    def without_a_plan(self, targets: str) -> Estimate:
        """With `all` or `none` of the blocks checkpointed, and the sharding that was given."""
        offload = targets != "none" and self.options.checkpoint.offload
        return self.estimate(self._with({"targets": targets, "offload": offload}), quick=True)

    def with_few_activations(self) -> Estimate:
        """Close to the leanest plan, and far quicker to find: all is recomputed, and what the host takes offloaded."""
        choice, count = Choice(Recompute(("block",)), self._layouts[0][0]), len(self._names)
        kept = sum(kept_by(self._timeline(0, self._only(0, choice, None))[0], self._names[0]))
        blocks = self.job.hardware.host_bytes // max(kept, 1) + 1 if self._available.chooses_offload else 0
        options = self._with({"targets": "all", "offload": f"first-{min(blocks, count)}"})
        return self.estimate(options, reduces_early=True in self._estimators, quick=True)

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
        return self._search(dict(self._variants([runnable[first] for first in self._firsts])))

    def _variants(self, offered: list[list[Choice]]) -> Iterator[tuple[Variant, list[list[Choice]]]]:
        """Each with its choices for each block. Offloading starts at the first block, and ends with the host's room."""
        shares = self._available.shares()
        moved = {
            (first, choice): sum(kept_by(self._timeline(first, self._only(first, choice, None))[0], self._names[first]))
            for first in {*self._firsts}
            for choice in offered[first]
            if choice.recompute.offloaded
        }
        if not self._available.chooses_offload:
            yield from ((Variant(share, False, max(moved.values(), default=0)), offered) for share in shares)
            return

        def offloading(most: int, blocks: int) -> list[list[Choice]]:
            return [
                [c for c in choices if not c.recompute.offloaded or (index < blocks and moved[first, c] <= most)]
                for index, (first, choices) in enumerate(zip(self._firsts, offered, strict=True))
            ]

        yield from ((Variant(share), offloading(0, 0)) for share in shares)
        for size in sorted({*moved.values()} - {0}):
            # The last offloaded block's tensors stay on the device.
            if (blocks := self.job.hardware.host_bytes // size + 1) > 1:
                yield Variant(shares[0], False, size), offloading(size, blocks)

    def _search(self, variants: dict[Variant, list[list[Choice]]]) -> Search:
        """Among these variants, each with gradients held and, where that is left open, reduced early."""
        head, *blocks, tail = stretches(self._plain, self._names)
        ends = [Link([entry], entry, *it) for it in (head, tail) for entry in [Entry(*it, self._units)]]

        @cache  # Equal blocks get the very same list, by which their prices are shared.
        def entries(first: int, choices: tuple[Choice, ...], share: float | None) -> list[Entry]:
            return [self._entry(first, choice, self._only(first, choice, share)) for choice in choices]

        plain = {i: self._entry(i, Choice(Recompute(), self._layouts[i][0]), self._eager) for i in {*self._firsts}}
        problems = {}
        for (early, pricer), (variant, offered) in product(self._pricers.items(), variants.items()):
            by_block = zip(self._firsts, offered, blocks, strict=True)
            links = [Link(entries(i, (*choices,), variant.share), plain[i], *it) for i, choices, it in by_block]
            chain = pricer.chain([ends[0], *links, ends[1]], variant.offload_bytes)
            problems[variant._replace(reduces_early=early)] = Problem(offered, chain)
        return Search(self._available, problems, self._estimator.compute_seconds(self._plain))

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

    def _timeline(self, index: int, options: Options) -> tuple[Timeline, Timeline]:
        name = self._names[index]
        if (key := (name, _traced_part(options))) not in self._timelines:
            marked = (unit for unit in self._marked if inside(unit, name))
            self._timelines[key] = self._tracer.block(name, _without_offload(options), marked)
        return self._timelines[key]

    def _entry(self, index: int, choice: Choice, options: Options) -> Entry:
        if (key := (index, choice, _traced_part(options))) not in self._entries:
            name, (forward, backward) = self._names[index], self._timeline(index, options)
            if choice.recompute.offloaded and backward:
                both = offloaded_alone(forward + backward, name, self.job.hardware)
                forward, backward = both[: len(forward) + 1], both[len(forward) + 1 :]
            reshards = {name + unit: choice.layout.reshards for unit in choice.layout.units}
            units = self._estimator.weights.units(reshards, name)
            units.pop(ROOT, None)
            self._entries[key] = Entry(forward, backward, units, self._layouts[index].index(choice.layout))
        return self._entries[key]

    def _whole(self, options: Options, units: Iterable[str], in_fp8: bool = True) -> Timeline:
        if (key := self._key(options, units, in_fp8)) not in self._timelines:
            self._timelines[key] = self._tracer.whole(_without_offload(options), units, in_fp8)
        return self._timelines[key]

    def _assembled(self, options: Options, units: Iterable[str]) -> Timeline:
        """For options that checkpoint all blocks or none."""
        if whole := self._timelines.get(self._key(options, units, True)):
            return whole
        recompute = Recompute(("block",) if options.checkpoint.targets == "all" else ())
        traced = {
            first: self._timeline(first, self._only(first, Choice(recompute, self._layouts[first][0]), None))
            for first in {*self._firsts}
        }
        sources = zip(self._names, self._firsts, strict=True)
        return with_blocks(self._plain, {name: (self._names[first], *traced[first]) for name, first in sources})

    def _key(self, options: Options, units: Iterable[str], in_fp8: bool) -> Hashable:
        return in_fp8, tuple(unit for unit in units if unit not in self._tracer.blocks), _traced_part(options)

    def _with(self, checkpoint: dict[str, Any]) -> Options:
        """The options with this in place of what they say to recompute."""
        blank = {"keep": "nothing", "activation_memory_budget": None, "offload": False}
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
    return options.checkpoint.model_dump_json(exclude={"offload"}), options.compile_keywords is None


def _without_offload(options: Options) -> Options:
    return options.updated({"checkpoint": {"offload": False}})
