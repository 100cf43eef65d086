import pytest
import torch

from composer_ext.compat import optim


def test_the_foreach_functions_work_on_each_tensor():
    tensors = [torch.tensor([2.0]), torch.tensor([14.0])]
    optim.foreach_add_(tensors, 2)
    optim.foreach_sqrt_(tensors)
    optim.foreach_mul_(tensors, 3)
    optim.foreach_lerp_(tensors, [torch.zeros(1)] * 2, 0.5)
    assert [tensor.item() for tensor in optim.foreach_div(tensors, [1, 3])] == [3, 2]


def test_a_plain_parameter_is_not_fsdp1s():
    """tests/optim/test_sharded.py has the other half, on ranks."""
    assert not optim.is_fsdp1_flattened(torch.nn.Parameter(torch.zeros(1)))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_newton_schulz_brings_singular_values_near_one():
    values = torch.linalg.svdvals(optim.newton_schulz()(torch.randn(8, 24) * 50).float())
    assert values.min() > 0.6 and values.max() < 1.3
