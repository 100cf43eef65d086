"""Transformer Engine on two ranks: under our sharding, DDP, and Composer's FSDP2 and FSDP1."""

from functools import partial

import pytest
import torch

from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from tests.parallel.exactness import MODES, jobs_in_their_trainers, ours
from tests.parallel.jobs import gap, on_ranks, train
from tests.ranks import run_ranks
from tests.te.fusing import gradients, hugging_face, loss_of, prepared
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION
from tests.tiny import Tiny, assert_identical


def counted(yaml):
    before = CALLS["fp8_gemm"]
    return train(yaml), CALLS["fp8_gemm"] - before


def test_under_our_sharding_checkpointing_and_resuming_change_no_bit(recipe, fuse, tmp_path):
    fp8 = {"backend": "te", "recipe": recipe, "fuse": fuse}
    jobs = {"none": (counted, ours(fp8, {"targets": "none"}))}
    for mode, reentrant in MODES.items():
        jobs[mode] = (counted, ours(fp8, {"reentrant": reentrant}))
        jobs[mode, "parts"] = (counted, ours(fp8, {"reentrant": reentrant}, fsdp_units=["attn", "ffn"]))
        if not fuse:  # A layer that is a unit by itself is not fused.
            jobs[mode, "layers"] = (counted, ours(fp8, {"reentrant": reentrant}, fsdp_units=["attn", "*_proj"]))
    saving = {"save_folder": str(tmp_path), "autoresume": True, "fsdp_config": {"state_dict_type": "sharded"}}
    jobs["saved"] = ours(fp8, {}) | saving | {"max_duration": "1ba"}
    jobs["resumed"] = ours(fp8, {}) | saving
    runs = on_ranks(2, jobs)
    plain, gemms = runs["none"]
    # 8 layers in 4 microbatches: one forward and two backward, and one more when recomputed.
    assert gemms == 8 * 4 * 3
    for key in jobs.keys() - {"none", "saved", "resumed"}:
        assert gap(runs[key][0], plain) == 0, key
        assert runs[key][1] == 8 * 4 * 4, key
    assert gap(runs["resumed"], plain) == 0


def llama_on_fsdp(recipe, checkpoint, sharded):
    """This rank's part of each gradient. Both ranks have the same batch, so their mean is one process's."""
    torch.manual_seed(0)
    model = hugging_face("llama", num_hidden_layers=2)
    applied = prepared(model, recipe, **checkpoint)
    if sharded:
        shard(model, applied.blocks, build_mesh("cpu", 1, 2))
    for _ in range(2):
        applied.forward_backward(partial(loss_of, model))
    assert len(applied.fusions.fused()) == 4
    return {name: value.full_tensor() if sharded else value for name, value in gradients(model).items()}


def joined_weights_under_fsdp(recipe):
    # Under FSDP2, TE quantizes a weight again in backward, and by then the delayed recipe has a newer scale.
    expected = llama_on_fsdp(recipe, {"targets": "none"}, sharded=recipe == "delayed")
    for checkpoint in ({"targets": "none"}, {}, {"reentrant": True}, {"targets": {"attn": "all", "ffn": "all"}}):
        assert_identical(llama_on_fsdp(recipe, checkpoint, sharded=True), expected)


def test_joined_weights_are_made_again_from_what_fsdp_gathers_for_backward(recipe):
    run_ranks(2, joined_weights_under_fsdp, recipe)


def hooked_on_one_rank():
    model = Tiny()
    if torch.distributed.get_rank() == 0:
        model.model.blocks[0].ffn[0].register_forward_hook(lambda *_: None)
    applied = prepared(model, "delayed")
    applied.forward_backward(partial(loss_of, model))
    scales = applied.backend.scales(applied.layers)
    return len(applied.fusions.fused()), scales["model.blocks.2.ffn.2"]["forward_scale"].tolist()


def test_a_hook_on_one_rank_leaves_the_all_reduce_of_the_delayed_scales_in_step():
    (unhooked, scales), (hooked, other_scales) = run_ranks(2, hooked_on_one_rank)[::-1]
    assert (unhooked, hooked) == (6, 5)
    assert scales == other_scales and scales[0] > 1


def weight_casts_and_warnings(yaml):
    before = CALLS["weight_cast"]
    said = train(yaml).warnings
    return CALLS["weight_cast"] - before, sum("[cache-weights-unused]" in message for message in said)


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
