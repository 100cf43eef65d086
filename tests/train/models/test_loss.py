from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from composer_ext.train.models import loss as loss_module
from composer_ext.train.models import loss_kernel
from composer_ext.train.models.loss import chunk_rows, fused_cross_entropy
from composer_ext.train.models.loss_kernel import CompiledPass, LogitShape, eager_pass
from tests.expect import warns
from tests.memory import peak_bytes


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_module, "chunk_rows", lambda tokens, dtype: 128)
        yield


def unfused(hidden, weight, bias, targets, shape):
    logits = functional.linear(hidden, weight, bias) * shape.scale
    logits = shape.cap * torch.tanh(logits / shape.cap) if shape.cap else logits
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


def problem(tokens, vocabulary=40, width=8, ignored=0.2):
    torch.manual_seed(0)
    tensors = [torch.randn(size).requires_grad_() for size in ((tokens, width), (vocabulary, width), (vocabulary,))]
    return tensors, torch.randint(vocabulary, (tokens,)).where(torch.rand(tokens) >= ignored, -100)


def results(function, tensors, targets, shape=LogitShape(), factor=1.0, dtype=None):  # noqa: B008
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = function(*tensors, targets, shape)
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    return [loss, *torch.autograd.grad(loss * factor, wanted)]


def errors(actual, expected):
    return [((a - b).norm() / b.norm().clamp(min=1e-9)).item() for a, b in zip(actual, expected, strict=True)]


@settings(max_examples=60)
@given(
    tokens=st.sampled_from([1, 7, 128, 129, 700]),
    shape=st.builds(LogitShape, st.sampled_from([1.0, 0.3]), st.sampled_from([None, 2.0])),
    has_bias=st.booleans(),
    frozen=st.sampled_from([None, 0, 1]),
    ignored=st.sampled_from([0.0, 0.3, 1.0]),
    factor=st.sampled_from([1.0, 0.01, 65536.0]),
)
def test_loss_and_gradients_are_torchs(tokens, shape, has_bias, frozen, ignored, factor):
    tensors, targets = problem(tokens, ignored=ignored)
    tensors[2] = tensors[2] if has_bias else None
    if frozen is not None:
        tensors[frozen].requires_grad_(False)
    ours, torchs = (results(loss, tensors, targets, shape, factor) for loss in (fused_cross_entropy, unfused))
    assert max(errors(ours, torchs)) < 1e-5


@pytest.mark.parametrize(("tokens", "rows"), [(100, 2048), (16384, 4096), (16385, 4224), (10**6, 8192)])
def test_chunks_are_sized_for_a_gpu(tokens, rows):
    assert chunk_rows(tokens, torch.bfloat16) == rows
    assert chunk_rows(tokens, torch.float16) == min(rows, 4096)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1 / 600), (torch.float16, 1024 / 600)])
@pytest.mark.parametrize("tokens", [512, 8000], ids=["one sum", "many sums"])
def test_under_autocast_it_is_as_close_to_fp32_as_torchs(dtype, factor, tokens):
    tensors, targets = problem(tokens)
    exact = results(unfused, tensors, targets, factor=factor)
    ours, torchs = (
        results(loss, tensors, targets, factor=factor, dtype=dtype) for loss in (fused_cross_entropy, unfused)
    )
    assert [value.dtype for value in ours] == [torch.float32] * 4
    for our_error, torchs_error in zip(errors(ours, exact), errors(torchs, exact), strict=True):
        assert 0 < our_error < max(1.5 * torchs_error, 1e-3)


def test_weights_in_bf16_as_fsdp_gathers_them():
    tensors, targets = problem(600)
    rounded = [tensor.detach().bfloat16().requires_grad_() for tensor in tensors]
    ours = results(fused_cross_entropy, rounded, targets)
    assert [value.dtype for value in ours] == [torch.float32] + [torch.bfloat16] * 3
    assert max(errors(ours, results(unfused, tensors, targets))) < 0.02


def test_a_target_too_unlikely_for_fp32_still_has_its_loss():
    loss = fused_cross_entropy(torch.ones(1, 1), torch.tensor([[500.0], [0]]), None, torch.tensor([1]), LogitShape())
    assert loss.item() == 500


def test_never_holds_all_the_logits():
    tensors, targets = problem(2048, vocabulary=2048)
    all_logits = 2048 * 2048 * 4
    assert peak_bytes(lambda: results(fused_cross_entropy, tensors, targets)) < all_logits / 5
    assert peak_bytes(lambda: results(unfused, tensors, targets)) > 2 * all_logits


def test_eval_makes_no_gradient():
    tensors, targets = problem(4, vocabulary=2048, width=256)
    with torch.no_grad():
        assert peak_bytes(lambda: fused_cross_entropy(*tensors, targets, LogitShape())) < tensors[1].nbytes / 10


def test_a_second_backward_is_an_error_not_a_wrong_gradient():
    tensors, targets = problem(8)
    loss = 2 * fused_cross_entropy(*tensors, targets, LogitShape())
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu  # A CPU would not round it either way.
def test_the_factor_is_not_rounded_to_the_gradients_type():
    tensors, targets = problem(500, vocabulary=200)
    rounded, targets = [tensor.detach().cuda().bfloat16().requires_grad_() for tensor in tensors], targets.cuda()
    factor = 1 + 2**-8.1  # 1 in bf16
    plain, scaled = (results(fused_cross_entropy, rounded, targets, factor=f)[2].double().norm() for f in (1.0, factor))
    assert scaled / plain > 1 + 2**-10


def test_a_target_outside_the_vocabulary_is_an_error():
    tensors, targets = problem(8)
    for target in (-1, 40):
        with pytest.raises(RuntimeError, match="out of bounds"):
            fused_cross_entropy(*tensors, targets.fill_(target), LogitShape())


def test_the_operation_declares_what_it_does():
    arguments = (torch.randn(5, 9), torch.tensor([1, -100, 8, 0, 3]), 0.5, 2.0, True)
    torch.library.opcheck(loss_kernel.chunk_loss, arguments, test_utils=("test_schema", "test_faketensor"))


def assert_same_as_eager(compiled, device="cpu", dtype=torch.float32, rows=(50,)):
    for count in rows:
        logits = torch.randn(count, 1003, device=device, dtype=dtype)
        targets = problem(count, 1003)[1][:, None].to(device)
        copies = logits.clone(), logits.clone()
        sums = [run(copy, targets, 0.3, 2.0, True) for run, copy in zip((compiled, eager_pass), copies, strict=True)]
        torch.testing.assert_close(*sums)
        torch.testing.assert_close(*copies)


def test_without_a_compiler_it_warns_once_and_gives_the_same(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with warns("loss-not-compiled") as caught:
        assert_same_as_eager(CompiledPass(), rows=(50, 50))
    assert sum("loss-not-compiled" in str(warning.message) for warning in caught) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")
def test_inductor_compiles_it_inside_the_operation_under_a_whole_model_compile(monkeypatch):
    monkeypatch.setattr(loss_kernel, "eager_pass", CompiledPass())  # So the CPU runs what a GPU runs.
    (tensors, targets), shape = problem(700, vocabulary=1003), LogitShape(0.3, 2.0)
    for loss in (fused_cross_entropy, torch.compile(fused_cross_entropy, fullgraph=True)):
        assert max(errors(results(loss, tensors, targets, shape), results(unfused, tensors, targets, shape))) < 1e-5
    # In bf16, the weight's gradient is summed in two types.
    actual = results(loss, tensors, targets, shape, dtype=torch.bfloat16)
    assert max(errors(actual, results(unfused, tensors, targets, shape))) < 0.02


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")
def test_the_gpus_kernel_is_the_same_and_allocates_no_logits():
    assert_same_as_eager(CompiledPass(), "cuda", torch.bfloat16, rows=(2048, 77, 1))
    logits, targets = torch.randn(2048, 50368, device="cuda").bfloat16(), torch.zeros(2048, device="cuda").long()
    loss_kernel.chunk_loss(logits, targets, 1.0, None, True)  # Compiling and tuning take copies.
    torch.cuda.reset_peak_memory_stats()
    loss_kernel.chunk_loss(logits, targets, 1.0, None, True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < logits.nbytes / 100
