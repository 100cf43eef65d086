"""Transformer Engine's layers, fused and not, on ranks that split their sequences."""

import pytest

from tests.parallel.exactness import MODES, ours
from tests.parallel.jobs import gap, on_ranks
from tests.te.conftest import RECIPES
from tests.te.test_on_ranks import counted


@pytest.mark.slow
def test_checkpointing_changes_no_bit_and_the_run_stays_near_that_of_whole_sequences():
    jobs, cases = {}, list(zip(RECIPES, (True, False), MODES.values(), strict=False))
    for recipe, fuse, reentrant in cases:
        fp8 = {"backend": "te", "recipe": recipe, "fuse": fuse}
        for name, checkpoint in {"none": {"targets": "none"}, "checkpointed": {"reentrant": reentrant}}.items():
            job = ours(fp8, checkpoint) | {"global_train_batch_size": 4}
            job["model"]["resid_pdrop"] = 0
            jobs[recipe, name] = (counted, job | {"cp_config": {"context_parallel_degree": 2}})
        jobs[recipe, "whole"] = (counted, job)
    runs = on_ranks(2, jobs)
    for recipe, *_ in cases:
        plain, gemms = runs[recipe, "none"]
        # 8 layers in 4 microbatches: one forward and two backward.
        assert gemms == 8 * 4 * 3
        assert gap(runs[recipe, "checkpointed"][0], plain) == 0
        assert gap(runs[recipe, "whole"][0], plain) < 0.01
