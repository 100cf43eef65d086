import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from composer_ext.train.models.loss import LogitShape, fused_cross_entropy, plain_cross_entropy
from tests.memory import peak_bytes


def unfused(hidden, weight, bias, targets, shape):
    return plain_cross_entropy(shape.apply(functional.linear(hidden, weight, bias)), targets)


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
    tokens=st.sampled_from([1, 7, 256, 257, 700]),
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


def test_at_a_size_where_other_kernels_are_chosen():
    tensors, targets = problem(300, vocabulary=1100, width=64)
    assert max(errors(results(fused_cross_entropy, tensors, targets), results(unfused, tensors, targets))) < 1e-5


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1 / 600), (torch.float16, 1024 / 600)])
def test_under_autocast_it_is_as_close_to_fp32_as_torchs(dtype, factor):
    tensors, targets = problem(600)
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
