from functools import partial
from itertools import product

import pytest
import torch
import transformer_engine.pytorch as te
from composer.models import HuggingFaceModel
from hypothesis import HealthCheck, given, settings
from torch.utils.checkpoint import CheckpointError, checkpoint
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager
from transformers import LlamaConfig, LlamaForCausalLM

from composer_ext.core import transform
from tests import awkward
from tests import drawn as drawn_blocks
from tests.awkward import CASES, OutOfMemory, net
from tests.drawn import draws, gradients
from tests.expect import raises
from tests.te.conftest import EVERY_RECIPE, RECIPES
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION, tex
from tests.te_harness.pretend_cuda import CUDA_GENERATOR
from tests.tiny import QUICK_COMPILE, Block, Tiny, algorithm, assert_identical, differs, train
from tests.train.models.small import mpt
from tests.train.models.small import tokens as mpt_tokens

MODES = pytest.mark.parametrize("reentrant", [False, True])
# 3 blocks of 4 layers, in 4 steps of 2 microbatches.
LAYER_CALLS = 3 * 4 * 4 * 2


def wide_llama(**settings):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return HuggingFaceModel(LlamaForCausalLM(LlamaConfig(vocab_size=48, num_hidden_layers=2, **sizes, **settings)))


def matrix():
    """By default, every case on the path that most runs take, and two cases on the others."""
    for name, recipe, fuse in product(CASES, EVERY_RECIPE, (True, False)):
        quick = (fuse and recipe in RECIPES) or name in ("tidy", "hugging_face_with_its_cache_on")
        label = f"{name}-{recipe}-{'fused' if fuse else 'unfused'}"
        yield pytest.param(name, recipe, fuse, id=label, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "recipe", "fuse"), matrix())
def test_checkpointing_changes_no_bit(name, recipe, fuse, monkeypatch):
    if recipe == "blockwise":  # Its tiles are 128 wide.
        monkeypatch.setattr(Tiny.__init__, "__defaults__", (128, *Tiny.__init__.__defaults__[1:]))
        monkeypatch.setattr(awkward, "llama", wide_llama)
    # Two steps reach everything that the cases set up, and the second starts from the first one's gradients.
    monkeypatch.setattr(awkward, "train", partial(train, max_duration="2ba"))
    settings = partial(algorithm, "te", recipe, {"fuse": "auto" if fuse else False})
    expected = CASES[name](settings(targets="none"))
    unchecked = CALLS["fp8_gemm"]
    for reentrant in (False, True):
        CALLS.clear()
        assert_identical(CASES[name](settings(reentrant=reentrant)), expected)
        assert CALLS["fp8_gemm"] > unchecked > 0


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(drawn=draws)
def test_any_signature_output_selector_and_mode(recipe, fuse, drawn, monkeypatch):
    FP8GlobalStateManager.reset()
    monkeypatch.setattr(drawn_blocks, "algorithm", partial(algorithm, fp8={"fuse": fuse}))
    expected = gradients(drawn, "te", recipe, targets="none")
    assert_identical(gradients(drawn, "te", recipe, **drawn["checkpoint"]), expected)


@MODES
def test_each_layer_runs_three_fp8_matmuls_and_a_fourth_when_recomputed(recipe, reentrant, monkeypatch):
    train(algorithm("te", recipe, targets="none"))
    assert CALLS["fp8_gemm"] == 3 * LAYER_CALLS
    CALLS.clear()
    modes, real = [], te.checkpoint
    monkeypatch.setattr(te, "checkpoint", lambda *a, **k: modes.append(k["use_reentrant"]) or real(*a, **k))
    train(algorithm("te", recipe, reentrant=reentrant))
    assert CALLS["fp8_gemm"] == 4 * LAYER_CALLS
    assert modes == [reentrant] * (LAYER_CALLS // 4)


@MODES
def test_a_recompute_adds_no_amax_reduction(reentrant):
    train(algorithm("te", "delayed", reentrant=reentrant))
    # After the forward, the loss and the backward of each of 8 microbatches.
    assert CALLS["fused_amax_and_scale_update_after_reduction"] == 3 * 8


class Stock(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.ffn[0], self.ffn[2] = te.Linear(width, 4 * width, device="cpu"), te.Linear(4 * width, width, device="cpu")


def through(function, **keywords):
    def run_blocks(self, x):
        for block in self.blocks:
            x = function(block, x, **keywords)
        return x

    return net(run_blocks)


def test_the_control_stock_composer_with_torchs_checkpoint_differs_or_crashes():
    run = partial(train, None, precision="amp_fp8")
    expected = run(Tiny(block=Stock))
    assert differs(run(Tiny(block=Stock, net=through(checkpoint, use_reentrant=True))), expected)
    with pytest.raises(CheckpointError):
        run(Tiny(block=Stock, net=through(checkpoint, use_reentrant=False)))


def test_the_delayed_scales_move_as_in_stock_composer():
    assert_identical(
        *(
            {name: value for name, value in weights.items() if "_extra_state" not in name}
            for weights in (
                train(algorithm("te", "delayed"), Tiny(block=Stock)),
                train(None, Tiny(block=Stock), precision="amp_fp8"),
            )
        )
    )


@MODES
def test_a_models_own_torch_checkpoint_is_refused_before_any_update(recipe, reentrant):
    model = Tiny(net=through(checkpoint, use_reentrant=reentrant))
    with raises("recomputed-without-fp8"):
        train(algorithm("te", recipe, targets="none"), model)
    assert_identical(model.state_dict(), Tiny().state_dict())


@MODES
@pytest.mark.parametrize("where", ["inside", "around"])
def test_nested_checkpoints_are_exact_or_under_the_delayed_recipe_refused(recipe, reentrant, where):
    class Nested(Block):
        def forward(self, x):
            return x + self.ffn(te.checkpoint(self.attn, x.tanh(), use_reentrant=reentrant))

    def model():
        return Tiny(block=Nested) if where == "inside" else Tiny(net=through(te.checkpoint, use_reentrant=reentrant))

    expected = train(algorithm("te", recipe, targets="none"), model())
    if recipe == "delayed":
        with raises("nested-checkpoints"):
            train(algorithm("te", recipe, reentrant=reentrant), model())
    else:
        assert_identical(train(algorithm("te", recipe, reentrant=reentrant), model()), expected)


@MODES
def test_running_out_of_memory_inside_a_recomputed_layer(reentrant, monkeypatch):
    """It must leave what a failure at the start of that block's backward leaves."""

    def run(**settings):
        model = Tiny(dropout=0)  # The retry's random numbers depend on how far the failed try got.
        callback = OutOfMemory(torch.nn.Identity())
        block = model.model.blocks[1]
        name = "generic_gemm" if VERSION >= (2, 0) else "te_gemm_ts"
        real, reached = getattr(tex, name), []
        block.register_full_backward_pre_hook(lambda *_: reached.append(True) if callback.armed else None)

        def gemm(*args, **kwargs):
            if reached:
                callback.fail(None, None)
            return real(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(tex, name, gemm)
            return train(algorithm("te", "delayed", **settings), model, callbacks=callback)

    assert_identical(run(reentrant=reentrant), run(targets="none"))


@MODES
def test_dropout_from_cudas_generator_is_replayed(recipe, reentrant):
    class OnCuda(Block):
        def forward(self, x):
            return super().forward(x) * (torch.rand(x.shape, generator=CUDA_GENERATOR.generator) > 0.1)

    def run(**settings):
        CUDA_GENERATOR.generator.manual_seed(0)
        return train(algorithm("te", recipe, **settings), Tiny(block=OnCuda))

    assert_identical(run(reentrant=reentrant), run(targets="none"))


@MODES
def test_bf16_autocast_surrounds_fp8_in_the_forward_and_in_the_recompute(recipe, reentrant, monkeypatch):
    monkeypatch.setattr(transform, "autocast_dtype", lambda device_type: torch.bfloat16)
    model, dtypes = Tiny(), []
    for module in (model.model.blocks[0].attn.out, model.model.head):
        module.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    actual = train(algorithm("te", recipe, reentrant=reentrant), model)
    assert dtypes == [torch.bfloat16] * 3 * 8
    assert_identical(actual, train(algorithm("te", recipe, targets="none")))


@MODES
def test_the_compiler_goes_inside_tes_checkpoint(recipe, reentrant):
    actual = train(algorithm("te", recipe, compile=QUICK_COMPILE, reentrant=reentrant))
    assert CALLS["fp8_gemm"] == 4 * LAYER_CALLS
    assert_identical(actual, train(algorithm("te", recipe, compile=QUICK_COMPILE, targets="none")))


def test_a_compiled_mpt_block_is_not_compiled_anew_for_each_call(recipe):
    model, batch = mpt(), mpt_tokens()
    applied = transform.transform(model, algorithm("te", recipe, compile={"backend": "eager"}).options)
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            applied.forward_backward(lambda: model.loss(model(batch), batch))
    assert CALLS["fp8_gemm"] == 3 * 4 * len(applied.layers)


@MODES
def test_cached_weights_are_quantized_once_a_step(recipe, reentrant):
    cached = partial(algorithm, "te", recipe, {"cache_weights": True})
    keywords = {"device_train_microbatch_size": 1}
    expected = train(cached(targets="none"), **keywords)
    assert CALLS["weight_cast"] == 12 * 4
    CALLS.clear()
    assert_identical(train(cached(reentrant=reentrant), **keywords), expected)
    assert CALLS["weight_cast"] == 12 * 4
    if recipe == "tensorwise":  # The delayed recipe would give each microbatch's copy a newer scale.
        assert_identical(train(algorithm("te", recipe), **keywords), expected)
