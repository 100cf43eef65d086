"""Experts on TE's GroupedLinear."""

import pytest
import torch

from composer_ext.compat.te import GROUPS_WITH_CURRENT_SCALES
from composer_ext.core.grouped.observer import ExpertObserver
from tests.mixtures import AVAILABLE, FAMILIES, gradients, mixture, worst_gap
from tests.te.conftest import EVERY_RECIPE
from tests.te.fusing import prepared
from tests.te_harness import CALLS
from tests.tiny import QUICK_COMPILE, assert_identical

grouped = pytest.mark.skipif(not GROUPS_WITH_CURRENT_SCALES, reason="this TE groups only with the delayed recipe")
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def step(applied):
    return gradients(applied.model, applied.forward_backward)


@grouped
@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_every_recipe_runs_the_experts_in_fp8_near_fp32(recipe):
    # gpt-oss, where there is one. Every token goes to every expert, so that rounding can change no choice.
    family, keys = (AVAILABLE[-1] if "gpt_oss" in AVAILABLE else "mixtral"), WIDE | {"experts": 3, "top_k": 3}
    applied = prepared(mixture(family, **keys), recipe, {"exclude": ["self_attn"]}, targets="none")
    assert 0.005 < worst_gap(step(applied), gradients(mixture(family, **keys))) < 0.25
    assert CALLS["te_general_grouped_gemm"] == 2 * 3 and CALLS["fp8_gemm"] == 2 * 3 * 3
    assert not applied.backend.scales(applied.layers)


@grouped
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_changes_no_bit_with_idle_experts(family, recipe):
    def two_steps(**checkpoint):
        applied = prepared(mixture(family, experts=12, top_k=1), recipe, **checkpoint)
        applied.guard.arm(not checkpoint)
        step(applied)
        assert not applied.guard.mismatches("cpu").any()
        return step(applied)

    expected = two_steps(targets="none")
    assert_identical(two_steps(), expected)
    assert_identical(two_steps(reentrant=True), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_fp8_off_the_loss_and_gradients_are_transformers(family):
    applied = prepared(mixture(family), "delayed")
    assert all(experts.matmul.is_fp8 == GROUPS_WITH_CURRENT_SCALES for experts in applied.experts.values())
    applied.switch.on = False
    torch.testing.assert_close(step(applied), gradients(mixture(family)), rtol=1e-4, atol=1e-6)
    assert not CALLS["fp8_gemm"]


@pytest.mark.parametrize("fuse", [False, "auto"])
def test_llama_4_may_add_to_its_shared_experts_output_in_place(fuse):
    def build():
        return mixture("llama4_text", num_local_experts=2, head_dim=16, intermediate_size_mlp=64)

    applied = prepared(build(), fp8={"fuse": fuse, "exclude": ["self_attn", "layers.0"]})
    assert 0.005 < worst_gap(step(applied), gradients(build())) < 0.25


@grouped
@pytest.mark.slow
def test_blocks_compile_around_the_grouped_matmuls():
    expected = step(prepared(mixture("qwen3_moe"), targets="none"))
    for reentrant in (False, True):
        applied = prepared(mixture("qwen3_moe"), compile=QUICK_COMPILE, reentrant=reentrant)
        applied.guard.arm()
        assert worst_gap(step(applied), expected) < 1e-4 and not applied.guard.mismatches("cpu").any()


@grouped
def test_the_monitor_counts_under_each_experts_own_scale():
    applied = prepared(mixture("qwen3_moe", num_hidden_layers=1), targets="none")
    experts = applied.model.model.layers[0].mlp.experts
    # One expert's hidden values are a million times the others', which one scale for all would flush.
    for parameter in [*experts.parameters()][:1]:
        (parameter.data[0] if parameter.dim() == 3 else parameter.data).mul_(1e6)
    observer = ExpertObserver(applied.mixtures, applied.experts, True, torch.device("cpu"))
    step(applied)
    flushed, _, total = observer.lost["model.layers.0.mlp.experts.down"][0]
    assert total == 32 * 2 * 64 and flushed / total < 0.25
