"""A few of the kills of benchmarks/kills.py, through real training."""

import random
from itertools import islice

import pytest

import tests.ranks  # noqa: F401  Its fork server has the imports, which makes a restart cheap.
from tests.train.saving.kills import trials


@pytest.mark.parametrize(
    "layout", [(1, "full"), (2, "sharded"), pytest.param((2, "full"), marks=pytest.mark.slow)], ids=str
)
def test_a_run_killed_during_a_save_ends_as_the_unbroken_one(tmp_path, layout):
    for trial in islice(trials(layout, tmp_path, random.Random(4)), 8):
        assert trial.same, trial
        if any(name.startswith(".saving") for name in trial.left):
            return
    pytest.fail("No kill fell in a save.")
