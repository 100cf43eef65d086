"""A few of the kills of benchmarks/kills.py, through real training."""

import random
from itertools import islice

import pytest

import tests.ranks  # noqa: F401  Its fork server has the imports, which makes a restart cheap.
from benchmarks.kills import trials


@pytest.mark.parametrize(
    ("layout", "kills"),
    [((1, "full"), 1), ((2, "sharded"), 1), pytest.param((2, "full"), 2, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, layout, kills):
    first, *others = islice(trials(layout, tmp_path, random.Random(4)), kills)
    assert any(name.startswith(".saving") for name in first.left), "the first kill is meant to fall in a save"
    assert all(trial.same for trial in (first, *others))
