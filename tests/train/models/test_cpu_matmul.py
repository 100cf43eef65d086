import pytest
import torch

from composer_ext.core import cpu_matmul
from composer_ext.core.cpu_matmul import onednn_matmul, with_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "gaps": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, ::2],
    "offset": lambda rows, columns: torch.randn(rows + 3, columns)[3:],
    "repeated": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}


@pytest.mark.parametrize("left", LAYOUTS)
def test_torchs_private_operator_multiplies_tensors_of_any_layout(left):
    for right in LAYOUTS.values():
        a, b, bias = LAYOUTS[left](33, 20), right(20, 17), torch.randn(34)[::2]
        torch.testing.assert_close(onednn_matmul(a, b, bias), torch.addmm(bias, a, b))


@pytest.mark.parametrize("keywords", [{"backend": "aot_eager"}, {"mode": "max-autotune"}, {"options": {"dce": True}}])
def test_a_users_own_tuning_is_left_alone(keywords):
    assert with_onednn(keywords) == keywords


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_matmuls_move_to_onednn_and_give_the_same_gradients(monkeypatch, dynamic):
    monkeypatch.setattr(cpu_matmul, "_amd_with_avx512", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    weight, x, upstream = (torch.randn(size).div(16).requires_grad_() for size in ((320, 256), (288, 256), (288, 320)))
    bias = torch.randn(320)
    if dynamic:  # As after a last short batch.
        torch._dynamo.mark_dynamic(x, 0)
    torch.compiler.reset()
    compiled = torch.compile(lambda: torch.nn.functional.linear(x, weight, bias), **with_onednn({}))

    def results(output):
        return output, *torch.autograd.grad(output, (x, weight), upstream)

    results(compiled())
    with torch.profiler.profile() as profile:
        actual = results(compiled())
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    torch.testing.assert_close(actual, results(torch.nn.functional.linear(x, weight, bias)))
