from itertools import pairwise

import numpy as np
import pytest

from composer_ext.planner import solver
from composer_ext.planner.solver import EXCLUDED, Runs, Stage, least_budget, path_cost, path_peak, solve
from tests.planner.oracles import brute_force, brute_force_in_runs, highs


def random_problem(seed, length):
    """Stages where keeping less tends to cost more, some of them repeated, and a budget that may be too small."""
    random = np.random.default_rng(seed)
    states = random.integers(1, 4)

    def stage():
        edges = states + random.integers(1, 6)
        before, after = (np.r_[np.arange(states), random.integers(0, states, edges - states)] for _ in range(2))
        kept = random.integers(-5, 100, edges)
        return Stage(before, after, 100 - kept + random.integers(-10, 30, edges), kept, random.integers(0, 150, edges))

    kinds = [stage() for _ in range(random.integers(1, 4))]
    stages = [kinds[random.integers(len(kinds))] for _ in range(length)]
    return stages, least_budget(stages) + int(random.integers(-10, 40 * length))


def solved_cost(stages, budget):
    path = solve(stages, budget)
    if path is None:
        return None
    assert path_peak(stages, path) <= budget
    edges = list(zip(stages, path, strict=True))
    assert all(first.after[i] == second.before[j] for (first, i), (second, j) in pairwise(edges))
    return path_cost(stages, path)


# With a beam of one the first pass is often wrong, so the exact pass has to do the work.
@pytest.mark.parametrize("beam", [1, solver._BEAM])
def test_equals_brute_force_on_200_problems(beam, monkeypatch):
    monkeypatch.setattr(solver, "_BEAM", beam)
    problems = [random_problem(seed, length=1 + seed % 7) for seed in range(200)]
    expected = [brute_force(*problem) for problem in problems]
    assert 5 < expected.count(None) < 50
    assert [solved_cost(*problem) for problem in problems] == expected


def test_the_cheapest_path_of_few_runs_equals_brute_force():
    dearer = 0
    for seed in range(60):
        stages, budget = random_problem(seed, length=2 + seed % 4)
        random, most = np.random.default_rng(seed), 1 + seed % 3
        kinds = [random.choice([EXCLUDED, 0, 0, 1, 1, 2], len(stage.cost)) for stage in stages]
        expected = brute_force_in_runs(stages, budget, kinds, most)
        runs = Runs(stages, budget)
        path = runs.cheapest(kinds, most, below=10**4)
        assert (path and path_cost(stages, path)) == expected
        if path:
            assert path_peak(stages, path) <= budget
            assert runs.cheapest(kinds, most, below=expected) is None
            dearer += expected > brute_force(stages, budget)
    assert dearer > 10


def test_equals_highs_on_longer_problems():
    for seed in range(10):
        stages, budget = random_problem(seed, length=16)
        path, proved = highs(stages, budget)
        assert proved
        assert solved_cost(stages, budget) == (path and path_cost(stages, path))


def test_the_least_budget_fits_and_a_byte_less_does_not():
    for seed in range(30):
        stages, _ = random_problem(seed, length=5)
        least = least_budget(stages)
        assert brute_force(stages, least - 1) is None
        assert solved_cost(stages, least) == brute_force(stages, least) is not None
