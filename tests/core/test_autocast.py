"""fp32 weights under bf16 autocast, as on one GPU and under DDP."""

import pytest
import torch

from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.transform import transform
from tests.tiny import Tiny, algorithm, tokens


@pytest.mark.parametrize("recipe", BACKENDS["emulated"].recipes)
def test_each_recipe_gives_bf16_outputs_and_fp32_gradients(recipe):
    model, plain, batch = Tiny(dropout=0), Tiny(dropout=0), tokens(2)
    plain.loss(plain(batch), batch).backward()
    applied = transform(model, algorithm(recipe=recipe).options)
    with applied.autocast("cpu", torch.bfloat16, training=True):
        assert model.model.blocks[0].ffn[0](torch.ones(32, 32)).dtype == torch.bfloat16
        loss = model.loss(model(batch), batch)
    loss.backward()
    actual, expected = (net.model.blocks[0].ffn[0].weight.grad for net in (model, plain))
    assert actual.dtype == torch.float32 and (actual - expected).norm() < 0.2 * expected.norm()
