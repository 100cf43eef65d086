"""A frozen FP8 layer, held against the same layer with a trainable weight."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.options import Options


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_it_gives_the_same_bits_with_two_matmuls_of_three_and_keeps_no_input(recipe, dtype):
    torch.manual_seed(0)
    backend = load_backend(Options.model_validate({"fp8": {"backend": "emulated", "recipe": recipe}}))
    layer, x = backend.convert(nn.Linear(64, 96)), torch.randn(2, 15, 64, requires_grad=True)
    runs = []
    for trainable in (True, False):
        layer.weight.requires_grad_(trainable)
        saved, x.grad, layer.bias.grad = [], None, None
        with FlopCounterMode(display=False) as counter:
            with (
                torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16),
                torch.autograd.graph.saved_tensors_hooks(lambda it, saved=saved: saved.append(it) or it, lambda it: it),
            ):
                y = layer(x).mul_(2)
            y.backward(y.detach().sin())
        runs.append(((y, x.grad, layer.bias.grad), counter.get_total_flops(), sum(tensor.numel() for tensor in saved)))
    (expected, all_flops, _), (actual, flops, kept) = runs
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert 3 * flops == 2 * all_flops > 0
    assert kept < layer.weight.numel() + x.numel()
