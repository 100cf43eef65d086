"""TE's fused layers in place of a model's own norms, projections and feed-forwards."""

import copy
import re
from functools import partial
from itertools import product
from types import MethodType

import pytest
import torch
import transformers
from composer import Callback
from safetensors.torch import load_file, save_model
from torch import nn

from composer_ext.compat.te import MLP_RECOMPUTES_ITSELF
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.fusion.match import REJECTED
from composer_ext.core.transform import compare_fused_blocks, transform
from tests.awkward import llama, train_hugging_face
from tests.expect import raises, warns
from tests.resuming import assert_resumes_exactly, saved_state
from tests.te.conftest import EVERY_RECIPE, RECIPES
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION, tex
from tests.tiny import QUICK_COMPILE, Block, Tiny, algorithm, assert_identical, tokens, train, trainer
from tests.train.models.small import mpt

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
TANH = {"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}}
MPT = {"d_model": 128, "n_heads": 4, "n_layers": 1, "max_seq_len": 32}
STATELESS = RECIPES[-1]


def hugging_face(family, **settings):
    sizes = SIZES | {"num_hidden_layers": 1, "vocab_size": 64, "head_dim": 32, "pad_token_id": 0} | settings
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


MODELS = {
    "mpt": partial(mpt, **MPT, ffn_config=TANH),
    "mpt without biases": partial(mpt, **MPT, no_bias=True, ffn_config=TANH),
    "gated mpt": partial(
        mpt,
        **MPT,
        norm_type="rmsnorm",
        attn_config={"fused_qkv": False},
        ffn_config={"ffn_type": "mptglu", "ffn_act_fn": {"name": "relu"}},
    ),
    **{name: partial(hugging_face, name) for name in ("llama", "qwen2", "gemma2", "phi3", "starcoder2")},
}


def prepared(model, recipe=STATELESS, fp8=(), **checkpoint):
    options = algorithm("te", recipe, fp8, **checkpoint).options
    backend = load_backend(options)
    compare_fused_blocks(model, options, backend, torch.device("cpu"))
    return transform(model.train(), options, backend=backend)


def loss_of(model, length=19):
    ids = tokens(2, length)
    batch = {"input_ids": ids, "labels": ids}
    if isinstance(model, Tiny):
        return model.loss(model(ids), ids)
    return model(**batch).loss if isinstance(model, transformers.PreTrainedModel) else model.loss(model(batch), batch)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def move_apart(model):
    """As FSDP has the weights."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def worst_gap(actual, expected):
    largest = max(tensor.norm() for tensor in expected.values())
    return max((actual[name] - tensor).norm() / max(tensor.norm(), largest / 100) for name, tensor in expected.items())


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


def test_a_kernel_that_computes_something_else_leaves_the_block_unfused(monkeypatch, capsys):
    name, real = ("swiglu", tex.swiglu) if VERSION >= (2, 0) else ("swiglu_ts", tex.swiglu_ts)
    expected = train_hugging_face(algorithm("te", STATELESS, {"fuse": False}), llama())
    monkeypatch.setattr(tex, name, lambda x, *rest: real(x.roll(x.shape[-1] // 2, -1), *rest))
    model = llama()
    assert_identical(train_hugging_face(algorithm("te", STATELESS), model), expected)
    assert "differs from the original" in vars(model.model.model.layers[2])[REJECTED]
    assert "Not fused" in capsys.readouterr().err
    with raises("nothing-fused", "differs"):
        train_hugging_face(algorithm("te", STATELESS, {"fuse": True}), llama())


def test_a_block_that_changes_a_norms_input_before_its_reader_runs_is_left_unfused():
    class Overwrites(Block):
        def forward(self, x):
            x = x.tanh() + 1
            normed = self.norm_1(x)
            x.data.mul_(x.data)
            return self.attn(normed)

    assert not prepared(Tiny(block=Overwrites)).fusions.fused()


def test_layers_that_are_left_out_of_fp8_are_left_out_of_fusions():
    applied = prepared(hugging_face("llama"), fp8={"exclude": ["v_proj", "down_proj"]})
    assert [str(group.fusion) for group in applied.fusions] == [
        "self_attn.q_proj + self_attn.k_proj",
        "post_attention_layernorm + mlp.gate_proj + mlp.up_proj",
    ]
    CALLS.clear()
    applied.forward_backward(partial(loss_of, applied.model))
    assert CALLS["fp8_gemm"] == 3 * 4


class Hooks(Callback):
    """Silences one module from the second batch on."""

    def __init__(self, name):
        self.name = name

    def batch_start(self, state, logger):
        if state.timestamp.batch == 1:
            module = state.model.model.blocks[1].get_submodule(self.name)
            module.register_forward_hook(lambda _, args, output: output * 0 * args[0].sum())

    def after_train_batch(self, state, logger):
        self.gradient = state.model.model.blocks[1].norm_2.weight.grad.clone()


@pytest.mark.parametrize("name", ["norm_2", "ffn", "ffn.0", "ffn.1", "ffn.2"])
def test_a_hook_that_comes_later_is_called_and_unfuses_its_layers(recipe, name):
    def run(**checkpoint):
        hooks = Hooks(name)
        with warns("unfused", name):
            weights = train(algorithm("te", recipe, **checkpoint), callbacks=hooks, max_duration="3ba")
        assert not hooks.gradient.any()
        return weights

    assert_identical(run(), run(targets="none"))


def test_a_hook_between_forward_and_backward_does_not_change_the_recompute(recipe):
    def run(**checkpoint):
        model = Tiny()
        applied = prepared(model, recipe, **checkpoint)

        def two_forwards():
            first = loss_of(model)
            with warns("unfused"), model.model.blocks[0].norm_1.register_forward_hook(lambda *_: None):
                return first + loss_of(model)

        applied.forward_backward(two_forwards)
        return gradients(model)

    assert_identical(run(), run(targets="none"))


@pytest.mark.parametrize("read", [lambda x: x * 1, lambda x: x.clone(), lambda x: torch.cat([x]), lambda x: x[:]])
def test_a_reader_that_the_sample_input_missed_gets_the_norms_output(read):
    class Masked(Block):
        def forward(self, x):
            normed = self.norm_1(x)
            return x + self.attn(read(normed) if x.shape[1] != 16 else normed)

    def run(fuse):
        model = Tiny(block=Masked)
        prepared(model, fp8={"fuse": fuse}).forward_backward(partial(loss_of, model))
        return {name: gradient for name, gradient in gradients(model).items() if gradient is not None}

    with warns("unfused", "norm_1"):
        assert_identical(run(True), run(False))


class Special(nn.Module):
    """A feed-forward that passes for a plain one until one of its settings or arguments says otherwise."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.layer_idx, self.dropout = 0, nn.Dropout(0.0)

    def forward(self, x, mask=None):
        hidden = self.dropout(self.up(x).relu()) / (1 + self.layer_idx)
        return self.down(hidden if mask is None else hidden * mask)


class AddsResidual(nn.LayerNorm):
    def forward(self, x, residual=None):
        return super().forward(x if residual is None else x + residual)


class Varies(Block):
    """Takes its `variation` on real batches only, which are longer than the sample."""

    variation = None

    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.norm_2, self.ffn, self.gate = AddsResidual(width), Special(width), nn.Linear(width, width)

    def forward(self, x):
        variation = self.variation if x.shape[1] != 16 else None
        normed = self.norm_2(x, x.sin()) if variation == "norm argument" else self.norm_2(x)
        x = x + (self.ffn(normed, mask=0.5) if variation == "ffn argument" else self.ffn(normed))
        return x * self.gate(normed).sigmoid() if variation == "another linear" else x


def vary(name):
    return lambda block: setattr(block, "variation", name)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda block: setattr(block.ffn, "layer_idx", 1), None),
        (None, lambda block: setattr(block.ffn, "layer_idx", 3)),
        (None, lambda block: setattr(block.ffn.dropout, "p", 1.0)),
        (None, lambda block: setattr(block.norm_2, "eps", 1.0)),
        *((vary(name), None) for name in ("norm argument", "ffn argument", "another linear")),
    ],
)
def test_a_block_that_departs_from_its_match_still_computes_its_own_function(before, after):
    def run(fuse):
        model = Tiny(block=Varies, dropout=0)
        for change in filter(None, [before]):
            change(model.model.blocks[1])
        applied = prepared(model, fp8={"fuse": fuse})
        for change in filter(None, [after]):
            change(model.model.blocks[1])
        applied.forward_backward(partial(loss_of, model, 24))  # Whole tiles, so that no padding comes between.
        return {name: gradient for name, gradient in gradients(model).items() if gradient is not None}

    assert worst_gap(run(fuse=True), run(fuse=False)) < 0.1


def test_a_patched_forward_stays_in_place():
    model = Tiny(block=Varies, dropout=0).eval()
    ffn = model.model.blocks[1].ffn
    ffn.forward = MethodType(lambda ffn, x: ffn.down(ffn.up(x).relu().square()), ffn)
    expected = model(tokens())
    assert torch.equal(prepared(model).model.eval()(tokens()), expected)


def test_a_mixture_of_experts_has_its_attention_fused():
    (group,) = prepared(hugging_face("mixtral")).fusions.fused()
    assert len(group.projections) == 3


def test_nothing_is_fused_where_te_is_told_to_run_backward_without_fp8():
    options = algorithm("te", STATELESS).options
    backend = load_backend(options)
    assert not backend.reason_not_to_fuse()
    object.__setattr__(backend.recipe, "backward_override", "high_precision")
    assert "NVTE_BACKWARD_OVERRIDE" in transform(Tiny(), options, backend=backend).rows()["Not fused"]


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
