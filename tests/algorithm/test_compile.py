import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd.graph import saved_tensors_hooks

from composer_ext.core import transform as transforming
from composer_ext.core.recompute import compiling
from composer_ext.core.transform import transform
from tests.algorithm.numerics import EMULATED, REAL
from tests.awkward import llama, train_hugging_face
from tests.expect import raises, warns
from tests.tiny import QUICK_COMPILE, Block, Tiny, algorithm, assert_identical, loader, tokens, train

counter = None


@torch._dynamo.register_backend(name="counting")
def counting(graph, inputs):
    return counter(graph, inputs)


def graphs(run):
    global counter
    counter = CompileCounterWithBackend(QUICK_COMPILE["backend"])
    run({"backend": "counting"})
    return counter.frame_count


@pytest.mark.parametrize("settings", [{}, {"reentrant": True}, {"targets": "none"}, {"targets": {"ffn": "all"}}])
def test_all_blocks_and_steps_share_one_graph(settings):
    keywords = {"eval_dataloader": loader(4, 7), "eval_interval": "2ba"}
    assert (
        graphs(lambda compile: train(algorithm("none", compile=compile, **settings), Tiny(depth=10), **keywords)) == 1
    )


def test_a_toggle_compiles_once_more_and_no_further():
    toggled = {"start": "2ba", "stop": "4ba"}
    assert graphs(lambda compile: train(algorithm(fp8=toggled, compile=compile), max_duration="6ba")) == 2


def test_hugging_face_blocks_share_one_graph_though_their_cache_is_on():
    assert graphs(lambda compile: train_hugging_face(algorithm("none", compile=compile), llama(use_cache=True))) == 1


def test_checkpointing_changes_no_bit_of_a_compiled_block():
    def run(**settings):
        return train(algorithm("none", compile=QUICK_COMPILE, **settings), train_dataloader=loader(length=5))

    expected = run(targets="none")
    for settings in ({}, {"reentrant": True}, {"keep": "attention", "offload": True}, {"targets": {"attn": "all"}}):
        assert_identical(run(**settings), expected)


class FeedForward(Block):
    """Two FP8 layers, because each takes seconds to trace."""

    def forward(self, x):
        return x + self.dropout(self.ffn(self.norm_2(x)))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "recipe"), [*EMULATED, *REAL])
def test_checkpointing_changes_no_bit_of_a_compiled_fp8_block(backend, recipe):
    def run(**settings):
        fp8_ckpt = algorithm(backend, recipe, compile=QUICK_COMPILE, **settings)
        return train(fp8_ckpt, Tiny(block=FeedForward), train_dataloader=loader(length=5))

    expected = run(targets="none")
    for settings in ({}, {"reentrant": True}, {"keep": "matmuls", "offload": True}):
        assert_identical(run(**settings), expected)


class Broken(Block):
    def forward(self, x):
        x = x + self.attn(x)
        torch._dynamo.graph_break()
        return x + self.ffn(x)


def test_a_graph_break_is_reported_and_the_pieces_are_still_compiled():
    with warns("graph-break", naming="Broken"):
        assert graphs(lambda compile: train(algorithm("none", compile=compile), Tiny(block=Broken))) == 2


def test_a_recompute_never_falls_back_to_eager(monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_GRAPHS", 2)
    model = Tiny(block=Broken, depth=1)
    transform(model, algorithm("none", compile={"backend": "eager"}).options)
    torch.compiler.reset()
    with warns("graph-break"), raises("recompile-limit", naming="Broken"):
        for length in (3, 4, 5):
            model(tokens(2, length))


KEEPS_MX_WEIGHTS = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="this torch has only emulated mxfp8, and its partitioner keeps those weights"
)


@pytest.mark.parametrize(
    "recipe", ["tensorwise", "rowwise", pytest.param("mxfp8", marks=[pytest.mark.slow, KEEPS_MX_WEIGHTS])]
)
@pytest.mark.parametrize("settings", [{"targets": "none"}, {"keep": "matmuls"}, {}])
def test_compiled_torchao_keeps_no_fp8_weight_for_backward(recipe, settings):
    model, saved = Tiny(depth=1, block=FeedForward), []
    applied = transform(model, algorithm(recipe=recipe, compile=QUICK_COMPILE, **settings).options)
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(tokens(10, 16))  # 160 tokens, which no weight has as a width.
    weights = {tuple(sorted(layer.weight.shape)) for layer in applied.layers.values()}
    copies = [tensor for tensor in saved if tuple(sorted(tensor.shape)) in weights]
    storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert copies and all(tensor.untyped_storage().data_ptr() in storages for tensor in copies)


@pytest.mark.slow
def test_inductor_with_checkpointing_agrees_with_inductor_without():
    def run(**settings):
        return train(algorithm("none", compile=True, **settings))

    expected = run(targets="none")
    assert_identical(run(reentrant=True), expected)
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_inductor_changes_no_bit_of_fp8_in_bf16_under_a_checkpoint(monkeypatch):
    monkeypatch.setattr(transforming, "autocast_dtype", lambda device_type: torch.bfloat16)

    def gradients(**settings):
        model, batch = Tiny(depth=2, dropout=0.0), tokens(2)
        applied = transform(model, algorithm(compile=True, **settings).options)
        applied.guard.arm()  # On an older torch, this moves the compiler inside the checkpoint.
        applied.forward_backward(lambda: model.loss(model(batch), batch))
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_identical(gradients(), gradients(targets="none"))
