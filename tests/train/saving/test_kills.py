"""A few of the kills of benchmarks/kills.py, through real training."""

import random
from itertools import islice

import pytest

from tests.train.saving.kills import Layout, trials


@pytest.mark.parametrize(
    "layout",
    [
        Layout(1, "full"),
        Layout(2, "sharded", in_background=True),
        pytest.param(Layout(2, "sharded"), marks=pytest.mark.slow),
        pytest.param(Layout(2, "full", in_background=True), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_killed_during_a_save_ends_as_the_unbroken_one(tmp_path, layout):
    for trial in islice(trials(layout, tmp_path, random.Random(4)), 8):
        assert trial.same, trial
        if any(name.startswith(".saving") for name in trial.left):
            return
    pytest.fail("No kill fell in a save.")
