"""TE's fused layers in place of a model's own norms, projections and feed-forwards."""

import copy
import re
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

from composer_ext.compat.te import MLP_RECOMPUTES_ITSELF
from composer_ext.core.fusion import match
from tests.expect import warns
from tests.resuming import assert_resumes_exactly, saved_state
from tests.te.conftest import EVERY_RECIPE
from tests.te.fusing import MODELS, STATELESS, gradients, hugging_face, loss_of, move_apart, prepared, worst_gap
from tests.te_harness import CALLS
from tests.tiny import QUICK_COMPILE, Block, Tiny, algorithm, assert_identical, train, trainer


@pytest.mark.parametrize(
    ("name", "recipe"),
    dict.fromkeys([*product(MODELS, [STATELESS]), *product(["mpt", "llama"], EVERY_RECIPE)]),
)
def test_fused_gradients_are_as_close_to_plain_torchs_as_unfused_ones(name, recipe):
    plain = MODELS[name]().train()
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(torch.randn_like(parameter) / 4)
    fused, unfused = prepared(copy.deepcopy(plain), recipe), prepared(copy.deepcopy(plain), recipe, {"fuse": False})
    loss_of(plain).backward()

    def gap(applied):
        for _ in range(2 if recipe == "delayed" else 1):  # Its first scales are guesses.
            applied.model.zero_grad()
            applied.forward_backward(partial(loss_of, applied.model))
        return worst_gap(gradients(applied.model), gradients(plain))

    assert 0.005 < gap(fused) < min(1.3 * gap(unfused), 0.3)
    assert [bool(group.fusion.feed_forward) for group in fused.fusions.fused()] == [False, True]
    assert list(fused.model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(("fuse", "casts", "matmuls"), [(True, 12, 12), (False, 21, 21)])
def test_a_llama_block_casts_a_shared_input_once(fuse, casts, matmuls):
    model = hugging_face("llama")
    applied = prepared(model, fp8={"fuse": fuse}, targets="none")
    CALLS.clear()
    applied.forward_backward(partial(loss_of, model))
    assert (CALLS["cast"], CALLS["fp8_gemm"]) == (casts, matmuls)


@pytest.mark.parametrize(("recipe", "compile"), [*product(EVERY_RECIPE, [False]), (STATELESS, QUICK_COMPILE)], ids=str)
@pytest.mark.parametrize("targets", ["all", {"attn": "all", "ffn": "all"}], ids=["block", "parts"])
def test_a_recompute_leaves_out_the_last_matmul_and_changes_no_bit(recipe, compile, targets):
    def run(**checkpoint):
        torch.manual_seed(0)
        model = hugging_face("llama")
        applied = prepared(model, recipe, compile=compile, **checkpoint)
        CALLS.clear()
        applied.forward_backward(partial(loss_of, model))
        return gradients(model), CALLS["fp8_gemm"]

    (expected, plain), (actual, recomputed) = run(targets="none"), run(targets=targets)
    assert_identical(actual, expected)
    assert (plain, recomputed) == (12, 15 if MLP_RECOMPUTES_ITSELF and recipe != "delayed" else 16)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("targets", ["all", {"attn": "all", "input_layernorm": "all", "ffn": "all"}], ids=str)
def test_joined_layers_are_exact_with_kept_attention_offloaded(recipe, targets, reentrant, apart):
    def run(**checkpoint):
        torch.manual_seed(0)
        model = hugging_face("qwen2", use_cache=False)
        applied = prepared(model, recipe, **checkpoint)
        if apart:
            move_apart(model)
        for _ in range(2):
            applied.forward_backward(partial(loss_of, model))
        assert len(applied.fusions.fused()) == 2
        return gradients(model)

    assert_identical(run(targets=targets, reentrant=reentrant, keep="attention", offload=True), run(targets="none"))


def test_joined_weights_outside_a_checkpoint_stay_behind_when_a_compiled_block_is_offloaded():
    def run(offload):
        torch.manual_seed(0)
        model = hugging_face("llama", num_hidden_layers=2, use_cache=False)
        applied = prepared(model, compile=QUICK_COMPILE, targets={"ffn": "all"}, offload=offload)
        move_apart(model)
        applied.forward_backward(partial(loss_of, model))
        return gradients(model)

    assert_identical(run(True), run(False))


def test_a_block_that_comes_to_save_a_tensor_after_its_feed_forward_is_still_exact():
    def run(**checkpoint):
        model = Tiny(dropout=0)
        applied = prepared(model, **checkpoint)
        assert all(group.fusion.feed_forward.ends_block for group in applied.fusions if group.fusion.feed_forward)
        model.model.blocks[1].dropout.p = 0.5
        applied.forward_backward(partial(loss_of, model))
        return gradients(model)

    assert_identical(run(), run(targets="none"))


@pytest.mark.parametrize("targets", ["none", "all"])
def test_joined_weights_take_no_memory_between_forward_and_backward_or_after(targets, monkeypatch):
    model, joined, cat = hugging_face("llama"), [], torch.cat
    applied = prepared(model, targets=targets)
    move_apart(model)

    def spy(tensors, *args, **kwargs):
        result = cat(tensors, *args, **kwargs)
        joined.extend([result] * isinstance(tensors[0], nn.Parameter))
        return result

    with monkeypatch.context() as patch, applied.autocast("cpu", None, training=True):
        patch.setattr(torch, "cat", spy)
        loss = loss_of(model)
    assert [matrix.untyped_storage().nbytes() for matrix in joined] == [0, 0]
    loss.backward()
    assert [matrix.untyped_storage().nbytes() for matrix in joined] == [0, 0]


def test_unsharded_weights_are_joined_with_no_copy_and_are_still_saved_as_separate_tensors(monkeypatch, tmp_path):
    def run(apart):
        torch.manual_seed(0)
        model, copies, cat = hugging_face("llama"), [], torch.cat
        applied = prepared(model)
        if apart:
            move_apart(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "cat", lambda parts, *a, **k: copies.append(type(parts[0])) or cat(parts, *a, **k))
            for _ in range(2):
                applied.forward_backward(partial(loss_of, model))
                optimizer.step()
        save_model(model, tmp_path / "saved")
        return load_file(tmp_path / "saved"), copies.count(nn.Parameter)

    (expected, copies), (actual, none) = run(apart=True), run(apart=False)
    assert_identical(actual, expected)
    assert copies > none == 0


def test_a_mixture_of_experts_has_its_attention_fused():
    (group,) = prepared(hugging_face("mixtral")).fusions.fused()
    assert len(group.projections) == 3


@pytest.mark.parametrize("frozen", ["embed_tokens|input_layernorm|post_attention", "k_proj|gate_proj", "embed|layers"])
def test_frozen_weights_in_bf16_get_no_gradient_and_the_rest_are_exact(frozen, monkeypatch):
    monkeypatch.setattr("composer_ext.core.transform.autocast_dtype", lambda device_type: torch.bfloat16)

    def run(**checkpoint):
        torch.manual_seed(0)
        model = hugging_face("llama")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not re.search(frozen, name))
        applied = prepared(model, **checkpoint)
        move_apart(model)
        applied.forward_backward(partial(loss_of, model))
        assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())
        return {name: gradient for name, gradient in gradients(model).items() if gradient is not None}

    for reentrant in (False, True):
        assert_identical(run(reentrant=reentrant), run(targets="none"))


def test_a_deep_copy_runs_its_own_weights():
    model = Tiny(dropout=0)
    applied, other = prepared(model), copy.deepcopy(model)
    applied.forward_backward(partial(loss_of, other))
    assert all(gradient is None for gradient in gradients(model).values())
    assert all(gradient is not None for gradient in gradients(other).values())


def test_the_start_up_comparison_draws_none_of_the_runs_random_numbers():
    model = Tiny()
    before = torch.get_rng_state()
    assert prepared(model).fusions.fused()
    assert torch.equal(torch.get_rng_state(), before)


class Split(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.q(x).tanh() * self.k(x)


class Joins(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.attn = Split(width)


def test_joined_layers_resume_exactly(recipe, tmp_path):
    assert_resumes_exactly(partial(algorithm, "te", recipe), tmp_path, model=partial(Tiny, block=Joins))


def test_delayed_scales_are_stored_by_layer_and_resume_fused_or_not(tmp_path):
    def scales(fuse):
        saving = {"save_folder": str(tmp_path / str(fuse)), "save_filename": "saved.pt", "max_duration": "1ba"}
        train(algorithm("te", "delayed", {"fuse": fuse}), Tiny(block=Joins), **saving)
        return dict(saved_state(tmp_path / str(fuse) / "saved.pt")["algorithms"])["FP8Checkpointing"]["scales"]

    fused, unfused = scales(True), scales(False)
    assert fused.keys() == unfused.keys()
    for name in (name for name in fused if ".ffn." in name):
        torch.testing.assert_close(
            fused[name]["forward_scale"][:2], unfused[name]["forward_scale"][:2], rtol=0.2, atol=0
        )
        torch.testing.assert_close(
            fused[name]["backward_scale"][0], unfused[name]["backward_scale"][0], rtol=0.3, atol=0
        )

    fp8_ckpt = algorithm("te", "delayed")
    with warns("numerics-changed", "fp8.fuse"):
        trainer(fp8_ckpt, Tiny(block=Joins), load_path=str(tmp_path / "False/saved.pt")).close()
    loaded = fp8_ckpt.state_dict()["scales"]
    assert_identical(loaded["model.blocks.0.ffn.2"], unfused["model.blocks.0.ffn.2"])
    parts = [unfused[f"model.blocks.0.attn.{name}"]["forward_scale"] for name in "qk"]
    assert torch.equal(loaded["model.blocks.0.attn.q"]["forward_scale"], torch.minimum(*parts))


def test_start_up_matches_each_kind_of_block_once(monkeypatch):
    matched, real = [], match._match
    monkeypatch.setattr(match, "_match", lambda block: matched.append(block) or real(block))
    assert prepared(Tiny()).fusions.fused() and len(matched) == 1
