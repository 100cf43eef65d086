"""Transformer Engine on two ranks: under our sharding, DDP, and Composer's FSDP2 and FSDP1."""

import pytest

from tests.parallel.exactness import MODES, jobs_in_their_trainers, ours
from tests.parallel.jobs import gap, on_ranks, train
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION


def counted(yaml):
    before = CALLS["fp8_gemm"]
    return train(yaml), CALLS["fp8_gemm"] - before


def test_under_our_sharding_checkpointing_and_resuming_change_no_bit(recipe, tmp_path):
    fp8 = {"backend": "te", "recipe": recipe}
    jobs = {"none": (counted, ours(fp8, {"targets": "none"}))}
    for mode, reentrant in MODES.items():
        jobs[mode] = (counted, ours(fp8, {"reentrant": reentrant}))
        jobs[mode, "layers"] = (counted, ours(fp8, {"reentrant": reentrant}, fsdp_units=["attn", "*_proj"]))
    saving = {"save_folder": str(tmp_path), "autoresume": True, "fsdp_config": {"state_dict_type": "sharded"}}
    jobs["saved"] = ours(fp8, {}) | saving | {"max_duration": "1ba"}
    jobs["resumed"] = ours(fp8, {}) | saving
    runs = on_ranks(2, jobs)
    plain, gemms = runs["none"]
    # 8 layers in 4 microbatches: one forward and two backward, and one more when recomputed.
    assert gemms == 8 * 4 * 3
    for key in (*MODES, *((mode, "layers") for mode in MODES)):
        assert gap(runs[key][0], plain) == 0, key
        assert runs[key][1] == 8 * 4 * 4, key
    assert gap(runs["resumed"], plain) == 0


def weight_casts_and_warnings(yaml):
    before = CALLS["weight_cast"]
    said = train(yaml).warnings
    return CALLS["weight_cast"] - before, sum("cache_weights" in message for message in said)


def test_cached_weights_are_quantized_once_a_step_or_a_warning_says_that_they_are_not():
    yaml = ours({"backend": "te", "recipe": "delayed", "cache_weights": True}, {})
    casts, warned = on_ranks(2, {"cached": (weight_casts_and_warnings, yaml)})["cached"]
    assert (casts == 8 * 2, warned) == ((True, 0) if VERSION < (2, 0) else (False, 1))


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "FSDP1"])
def test_in_their_trainers_checkpointing_changes_no_bit(recipe, wrapper):
    jobs = jobs_in_their_trainers({"backend": "te", "recipe": recipe})
    runs = on_ranks(2, {mode: jobs[wrapper, mode] for mode in ("none", *MODES)})
    for mode, reentrant in MODES.items():
        assert gap(runs[mode]["result"], runs["none"]["result"]) == 0, mode
        assert (runs[mode]["block runs"], runs[mode]["reentrant"]) == (2, reentrant)
