"""Where a fused layer would not compute what the model does, the model's own modules run."""

from functools import partial
from types import MethodType

import pytest
import torch
from composer import Callback
from torch import nn

from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.fusion.match import REJECTED
from composer_ext.core.transform import transform
from tests.awkward import llama, train_hugging_face
from tests.expect import raises, warns
from tests.te.fusing import STATELESS, gradients, hugging_face, loss_of, prepared, worst_gap
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION, tex
from tests.tiny import Block, Tiny, algorithm, assert_identical, tokens, train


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


def test_nothing_is_fused_where_te_is_told_to_run_backward_without_fp8():
    options = algorithm("te", STATELESS).options
    backend = load_backend(options)
    assert not backend.reason_not_to_fuse()
    object.__setattr__(backend.recipe, "backward_override", "high_precision")
    assert "NVTE_BACKWARD_OVERRIDE" in transform(Tiny(), options, backend=backend).rows()["Not fused"]
