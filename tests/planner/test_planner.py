import dataclasses
import re
from itertools import groupby, pairwise

import pytest
import torch
from torch import nn

from composer_ext.compat.tracing import FakeTensor, FakeTensorMode
from composer_ext.core.recompute import compiling
from composer_ext.core.selectors import select
from composer_ext.core.sizes import parse_size
from composer_ext.core.transform import Applied
from composer_ext.environment.gpus import known_gpus
from composer_ext.planner.advice import OverBudgetError
from composer_ext.planner.fakes import RealPositions
from composer_ext.planner.hardware import CPU
from composer_ext.planner.microbatch import find_microbatch
from composer_ext.planner.replay import Phase, Replay
from composer_ext.planner.search import TOLERANCE, Variant
from composer_ext.planner.timeline import (
    BUFFERS,
    COPIES,
    GATHERED,
    GRADIENTS,
    ROOT,
    STATE,
    STEP,
    WEIGHTS,
    Mark,
)
from composer_ext.planner.tracer import Tracer
from composer_ext.planner.units import Weights
from composer_ext.planner.workload import FSDPSetup, Workload
from composer_ext.train.config.load import load_config
from composer_ext.train.plan_request import PlanRequest, prepare
from tests.expect import raises, warns
from tests.planner import six_blocks
from tests.planner.runs import EVERY_MICROBATCH, FSDP, budget_at, llama, planner_for, small, tiny_planner
from tests.tiny import QUICK_COMPILE, Block, Tiny, tokens

OPTION = "algorithms.fp8_ckpt."
TE = f"{OPTION}fp8.backend=te"
ON_GPUS = {"gpu": "h100", "world_size": 2}
TWO_BLOCKS = "model.n_layers=2"


@pytest.fixture(scope="module")
def sharded():
    return planner_for(FSDP, "device_train_microbatch_size=2", world_size=2)


def by_kind(*overrides, targets="none", **request):
    return planner_for(TWO_BLOCKS, *overrides, **request).without_a_plan(targets).by_kind


def test_a_gpt_of_six_blocks_fits_with_no_recompute_and_little_waiting():
    planner = six_blocks.planner()
    plan = planner.plan(six_blocks.BUDGET)
    assert plan.estimate.peak <= six_blocks.BUDGET < planner.without_a_plan("none").peak
    assert plan.settings["checkpoint"] == {"targets": "none"}
    assert plan.estimate.recompute_fraction == 0
    # Nothing can hide the root's gather and scatter, nor those of the first layer.
    unhidden = 2 * six_blocks.HARDWARE.collective_seconds(4 * 3072 * (8192 + 512 + 3 * 3072), 8)
    assert 0.95 * unhidden < plan.estimate.exposed_seconds < 0.04 * plan.estimate.step_seconds
    assert sum(row.added_seconds for row in plan.rows) == pytest.approx(plan.estimate.exposed_seconds, rel=0.05)
    # The tied embedding is in no unit but the root.
    assert all(unit.startswith("blocks.") for unit in plan.settings["fsdp_units"])


def test_more_memory_is_faster_and_the_stages_add_up_to_the_whole_trace(sharded):
    budgets = [budget_at(sharded, position) for position in (0, 0.3, 0.6, 1.5)]
    plans = [sharded.plan(budget) for budget in budgets]
    times = [plan.estimate.step_seconds for plan in plans]
    assert all(roomier <= tighter * (1 + TOLERANCE) for tighter, roomier in pairwise(times))
    assert times[0] > times[-1]
    for budget, plan in zip(budgets, plans, strict=True):
        assert CPU.with_reserve(plan.estimate.peak) <= budget
        assert max(row.peak for row in plan.rows) == pytest.approx(plan.estimate.peak, rel=0.01)


def test_the_quick_estimate_from_single_blocks_agrees_with_the_whole_trace():
    planner = tiny_planner(Tiny(depth=5, dropout=0))
    quick = planner.without_a_plan("all")
    whole = planner.estimate(planner.options.updated({"checkpoint": {"targets": "all"}}))
    assert (quick.peak, quick.step_seconds) == pytest.approx((whole.peak, whole.step_seconds), rel=0.005)


def test_no_choice_of_whole_blocks_that_fits_is_estimated_over_1_percent_faster(sharded):
    for count in (1, 3):
        peer = sharded.estimate(sharded.options.updated({"checkpoint": {"targets": f"first-{count}"}}))
        assert sharded.plan(CPU.with_reserve(peer.peak)).estimate.step_seconds <= peer.step_seconds * 1.01


def test_a_large_model_gets_a_plan_that_a_person_would_write():
    config = load_config("mpt-3b", ["model.n_layers=12"])
    planner, _ = prepare(config, PlanRequest(gpu="h100", world_size=8))
    search, scattered = planner.search, 0
    for position in (0.1, 0.5, 0.9):
        limit = planner.job.hardware.without_reserve(budget_at(planner, position))
        fastest = search.fastest(limit)
        simplest = search.simplest(limit, fastest)
        assert simplest.peak <= limit
        assert fastest.seconds <= simplest.seconds <= 1.01 * fastest.seconds
        assert search.settings(simplest).keys() == {"checkpoint"}
        assert len(list(groupby(simplest.choices))) <= 2
        scattered += len(list(groupby(fastest.choices))) > 2
    assert scattered


def test_a_plan_that_is_much_faster_wins_over_a_simpler_one():
    slow_links = dataclasses.replace(CPU, link_rate=1e6)
    sharding = FSDPSetup(1, 2, True, torch.float32, torch.float32, holds_gradients=False)
    planner = tiny_planner(Tiny(depth=2, dropout=0), hardware=slow_links, sharding=sharding)
    assert planner.plan(2**30).settings == {"checkpoint": {"targets": "none"}, "fsdp_reshard": "none"}


def test_with_memory_to_spare_no_recompute_is_traced(monkeypatch):
    traced, reroute = [], Applied.reroute
    monkeypatch.setattr(Applied, "reroute", lambda self, options: traced.append(options) or reroute(self, options))
    assert tiny_planner(Tiny(depth=2, dropout=0)).plan(2**30).settings == {"checkpoint": {"targets": "none"}}
    assert [options.checkpoint.targets for options in traced] == ["none", "none"]  # The model, and one block.


def test_budgets_are_held_against_the_memory_that_torch_sees():
    assert all(0.85 < gpu.memory_bytes / (gpu.gb_as_sold * 2**30) < 1 for gpu in known_gpus().values())
    config = small("model.n_layers=2")
    assert prepare(config, PlanRequest(gpu="h100"))[1] == 76 * 2**30
    with warns("budget-above-memory", "79.10 GiB"):
        prepare(config, PlanRequest("80GiB", gpu="h100"))


def test_an_impossible_budget_names_one_that_fits_and_what_to_change(sharded):
    with raises("over-budget", "device_train_microbatch_size=1") as caught:
        sharded.plan(2**20)
    least = parse_size(re.search(r"would fit is (\S+)\.$", caught.value.problem)[1])
    assert CPU.with_reserve(sharded.plan(least).estimate.peak) <= least
    with raises("over-budget"):
        sharded.plan(least - 2**17)


def test_under_auto_the_advice_is_not_a_larger_budget():
    planner = tiny_planner(Tiny(depth=2, dropout=0), budget="auto")
    with raises("over-budget", "budget: null") as caught:
        planner.plan(int(1.01 * planner.least()))
    assert "MiB" not in caught.value.fix


def test_the_whole_trace_overrules_stages_that_promise_too_much():
    planner = tiny_planner(Tiny(dropout=0))
    budget = budget_at(planner, 0.5)
    chain = planner.search.problems[Variant()].chain
    chain.stages[:] = [stage._replace(need=stage.need - 150_000) for stage in chain.stages]
    assert CPU.with_reserve(planner.plan(budget).estimate.peak) <= budget


@pytest.mark.parametrize(
    "given",
    [
        {"checkpoint": {"targets": "first-2"}},
        {"checkpoint": {"keep": {"attention": "last-1"}}, "fsdp_reshard": "first-1"},
        {"checkpoint": {"offload": True}, "fsdp_units": ["attn", "ffn"]},
    ],
    ids=str,
)
def test_given_settings_stay_and_the_plan_is_valid_beside_them(given):
    sharding = FSDPSetup(1, 2, True, torch.float32, torch.float32, holds_gradients=False)
    planner = tiny_planner(Tiny(dropout=0), sharding=sharding, **given)
    for position in (0, 2):
        settings = planner.plan(budget_at(planner, position)).settings
        assert not settings.get("checkpoint", {}).keys() & given["checkpoint"].keys()
        assert not settings.keys() & given.keys() - {"checkpoint"}


def test_a_weight_tied_across_blocks_stays_out_of_their_units():
    model = Tiny(depth=3, dropout=0)
    model.model.blocks[2].ffn[0].weight = model.model.blocks[0].ffn[0].weight
    sharding = FSDPSetup(1, 2, True, torch.float32, torch.float32, holds_gradients=False)
    units = tiny_planner(model, sharding=sharding).plan(2**30).settings["fsdp_units"]
    assert not {"blocks.0", "blocks.2", "blocks.0.ffn", "blocks.2.ffn", "blocks.*.ffn", "blocks.*.ffn.0"} & {*units}


def test_each_distinct_block_is_traced_once_and_a_wide_one_is_recomputed_as_itself(monkeypatch):
    model = Tiny(depth=5, dropout=0)
    model.model.blocks[3].ffn = nn.Sequential(nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32))
    traced, block = set(), Tracer.block
    monkeypatch.setattr(Tracer, "block", lambda self, name, *rest: traced.add(name) or block(self, name, *rest))
    planner = tiny_planner(model)
    plan = planner.plan(budget_at(planner, 1.1))
    assert traced == {"model.blocks.0", "model.blocks.3"}
    assert plan.rows[4].kept > 3 * plan.rows[3].kept


def test_frozen_early_blocks_are_planned():
    model = Tiny(dropout=0)
    nn.ModuleList([model.model.embed, model.model.blocks[0]]).requires_grad_(False)
    planner = tiny_planner(model)
    plan = planner.plan(budget_at(planner, 0.3))
    assert plan.rows[1].kept <= 0 < plan.estimate.recompute_fraction


def test_a_model_that_needs_values_is_refused_with_the_cause():
    class Routed(Block):
        def forward(self, x):
            return super().forward(x) + x[x > 0].sum()

    with raises("untraceable", "DynamicOutputShapeException"):
        tiny_planner(Tiny(block=Routed))


def test_before_the_blocks_positions_are_real_and_nothing_else_is():
    with FakeTensorMode(allow_non_fake_inputs=True), RealPositions():
        positions = torch.arange(4)[None].expand(2, -1)
        packed = (positions.diff() != 1).cumsum(-1)
        others = positions.float(), positions + torch.zeros(4, dtype=torch.long), torch.arange(2**40)
    assert packed.tolist() == [[0, 0, 0]] * 2
    assert all(isinstance(tensor, FakeTensor) for tensor in others)


def test_the_optimizers_state_and_step_are_counted():
    gpu = dataclasses.replace(CPU, cuda=True)
    model = Tiny(width=256, depth=2, dropout=0)
    sizes = tiny_planner(model, torch.optim.AdamW(model.parameters()), gpu, checkpoint={"targets": "all"})
    sizes = sizes.without_a_plan("all").by_kind
    assert sizes[GRADIENTS] == sizes[WEIGHTS] == sum(parameter.nbytes for parameter in model.parameters())
    assert sizes[STATE] == pytest.approx(2 * sizes[WEIGHTS], rel=0.001)
    assert sizes[STEP] == sizes[WEIGHTS]  # On CUDA, torch's AdamW takes the roots of all second moments at once.


def test_held_gradients_are_whole_and_reduced_ones_are_shards():
    held, reduced = (
        by_kind(FSDP, "device_train_microbatch_size=2", *keys, **ON_GPUS) for keys in ([], [EVERY_MICROBATCH])
    )
    assert held[GRADIENTS] >= 2 * held[WEIGHTS]
    assert reduced[WEIGHTS] <= reduced[GRADIENTS] < 1.5 * reduced[WEIGHTS]
    assert 0 < held[GATHERED] <= held[WEIGHTS]


def test_replicas_hold_their_reduced_shards_until_backward_ends():
    def buffers(replicas):
        sharding = FSDPSetup(replicas, 2, True, torch.bfloat16, torch.bfloat16, holds_gradients=False)
        job = Workload(model, [], tokens(1, 2), 1, dataclasses.replace(CPU, cuda=True), 2 * replicas, sharding)
        replay = Replay(job, weights := Weights(job, ()), weights.units({"model.blocks.0": True}), Phase(True, True))
        replay.run([Mark("backward_start", "model.blocks.0"), Mark("backward_end", "model.blocks.0")])
        during = replay.live[BUFFERS]
        replay.run([Mark("backward_end", ROOT)])
        return during, replay.live[BUFFERS]

    model = Tiny(depth=2, dropout=0)
    in_bf16 = 2 * sum(parameter.numel() for parameter in model.model.blocks[0].parameters())
    assert (buffers(1), buffers(2)) == ((in_bf16, 0), (in_bf16 + in_bf16 // 2, 0))


def test_sixteen_bit_and_fp8_copies_are_counted():
    matrices = 2 * 12 * 64**2
    assert by_kind(gpu="h100")[COPIES] == pytest.approx(2 * matrices, rel=0.03)
    assert by_kind(TE, gpu="h100")[COPIES] == pytest.approx(2 * matrices, rel=0.03)
    one_layer = 2 * 4 * 64**2  # The peak may come while a layer runs.
    assert by_kind(TE, FSDP, **ON_GPUS)[COPIES] <= one_layer
    assert by_kind(TE, FSDP, f"{OPTION}fp8.cache_weights=true", **ON_GPUS)[COPIES] <= one_layer
    cached = by_kind(TE, f"{OPTION}fp8.cache_weights=true", gpu="h100", targets="all")
    assert cached[COPIES] == pytest.approx(2 * matrices, rel=0.03)


def test_the_steps_outside_the_fp8_schedule_must_fit_too():
    always, late = (by_kind(TE, FSDP, *keys, **ON_GPUS) for keys in ([], [f"{OPTION}fp8.start=9ba"]))
    assert sum(late.values()) > sum(always.values())


def test_on_a_gpu_dropout_in_attention_keeps_no_scores():
    assert by_kind("model.attn_config.attn_pdrop=0.1", gpu="h100", targets="all") == by_kind(gpu="h100", targets="all")


@pytest.mark.slow
def test_compiled_blocks_on_a_gpu_may_get_the_compilers_own_budget():
    # On so small a model it wins only near the least memory, and only where offloading does not.
    given = f"{OPTION}fp8.backend=torchao", f"{OPTION}checkpoint.offload=false", "model.attn_config.attn_pdrop=0.1"
    planner = planner_for(*given, gpu="h100")
    settings = [planner.plan(budget_at(planner, position)).settings["checkpoint"] for position in (0, 0.05, 0.1)]
    shared = [plan for plan in settings if "activation_memory_budget" in plan]
    assert shared
    assert all(len(select(plan["targets"], 4)) < 4 for plan in shared)


@pytest.mark.slow
def test_compiled_blocks_share_their_graphs_in_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_GRAPHS", 2)
    planner = planner_for(*llama(tmp_path), TE, gpu="h100")
    assert planner.options.compile is True
    assert planner.estimate(planner.options).recompute_fraction > 0


@pytest.mark.slow
def test_a_block_that_compiles_in_pieces_is_offered_no_keep():
    class Broken(Block):
        def forward(self, x):
            torch.compiler.disable(len)(x)
            return super().forward(x)

    given = {"compile": QUICK_COMPILE, "checkpoint": {"activation_memory_budget": 1, "targets": "all"}}
    assert tiny_planner(Tiny(depth=2, dropout=0, block=Broken), **given).plan(2**30).settings == {}


class Stand:
    """A planner for which sizes up to 5 fit, and 3 is the fastest."""

    def __init__(self, size):
        self.size, self.estimate, self.step_seconds = size, self, abs(size - 3)

    def plan(self, budget):
        if self.size > 5:
            raise OverBudgetError("", "", "")
        return self


@pytest.mark.parametrize(
    ("batch", "goal", "size"), [(24, "largest", 5), (4, "largest", 4), (24, "fastest", 3), (10, "fastest", 2)]
)
def test_microbatch_search(batch, goal, size):
    assert find_microbatch(Stand, batch, 0, goal) == size
