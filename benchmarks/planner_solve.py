"""Time to solve, beside HiGHS on the same problem, and of all planning: python -m benchmarks.planner_solve"""

import argparse
import time
from itertools import product

from composer_ext.core.sizes import format_size
from composer_ext.planner.advice import OverBudgetError
from composer_ext.planner.planner import Planner
from composer_ext.planner.search import Variant
from composer_ext.planner.solver import least_budget, path_cost, path_peak, solve
from composer_ext.train.config.load import load_config
from composer_ext.train.plan_request import PlanRequest, prepare
from tests.planner import six_blocks
from tests.planner.oracles import highs


def mpt_3b(blocks: int) -> Planner:
    config = load_config("mpt-3b", [f"model.n_layers={blocks}"])
    return prepare(config, PlanRequest(gpu="h100", world_size=8))[0]


def row(name: str, planner: Planner, budget: int | None, limit: float) -> None:
    """With no budget given, the slowest of three: a quarter, half and three quarters of the way up from the least."""
    stages = planner.search.problems[Variant()].chain.stages
    least, most = least_budget(stages), path_peak(stages, solve(stages, 2**60) or [])
    runs = []
    for each in [budget] if budget else [least + (most - least) * quarter // 4 for quarter in (1, 2, 3)]:
        started = time.perf_counter()
        path = solve(stages, each)
        runs.append((time.perf_counter() - started, each, path_cost(stages, path or [])))
    seconds, budget, cost = max(runs)
    started = time.perf_counter()
    other, proved = highs(stages, budget, limit)
    outcome = "no plan" if other is None else f"{(path_cost(stages, other) - cost) / 1e6:+.3f} ms a step"
    outcome = f"{time.perf_counter() - started:.1f} s, {'proved' if proved else 'unproved'}, {outcome}"
    print(f"| {name} | {sum(len(stage.cost) for stage in stages)} | {seconds:.3f} s | {outcome} |", flush=True)


def start_up_row(yaml: str, ranks: int) -> None:
    started = time.process_time()
    planner, budget = prepare(load_config(yaml, []), PlanRequest("auto", "h100", ranks))
    try:
        outcome = f"`{planner.plan(budget).settings}`"
    except OverBudgetError:
        outcome = "none fits"
    print(f"| {yaml}, {ranks} GPUs | {outcome} | {time.process_time() - started:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="*", default=[32, 320])
    parser.add_argument("--highs-seconds", type=float, default=20)
    arguments = parser.parse_args()

    print("| Problem | Edges | Our solver | HiGHS, and its plan against ours |\n|---|---|---|---|")
    example = six_blocks.planner()
    row("a GPT of six blocks", example, six_blocks.BUDGET, arguments.highs_seconds)
    for blocks in arguments.blocks:
        row(f"mpt-3b with {blocks} blocks", mpt_3b(blocks), None, arguments.highs_seconds)

    plan = example.plan(six_blocks.BUDGET)
    found = plan.estimate
    print(
        f"\nThe GPT of six blocks: peak {format_size(found.peak)}, recompute {found.recompute_fraction:.0%}, "
        f"an estimated {found.exposed_seconds * 1e3:.2f} ms exposed in a step of {found.step_seconds * 1e3:.0f} ms "
        f"({found.exposed_seconds / found.step_seconds:.1%}), with {plan.settings}."
    )
    print("\n| `budget: auto` on H100s | Plan | CPU seconds |\n|---|---|---|")
    for yaml, ranks in product(("mpt-3b", "mpt-7b"), (8, 1)):
        start_up_row(yaml, ranks)


if __name__ == "__main__":
    main()
