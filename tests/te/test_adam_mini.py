import pytest
import torch
import transformer_engine.pytorch as te

from composer_ext import AdamMini
from composer_ext.optim.partition import UNPLACED, partition_model
from tests import tiny
from tests.te_harness import CALLS

# Four query heads and two KV heads of 8.
INTERLEAVED, STACKED = ((24, 8), (8, 1)) * 2, ((48, 8), (16, 1))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"query_weight": ((32, 8),), "key_weight": ((16, 8),), "value_weight": ((16, 1),)}),
        ({"fuse_qkv_params": True}, {"weight": INTERLEAVED}),
        ({"fuse_qkv_params": True, "qkv_weight_interleaved": False}, {"weight": STACKED}),
    ],
)
def test_roles_in_tes_own_layers(settings, expected):
    layer = te.TransformerLayer(32, 64, 4, num_gqa_groups=2, device="meta", **settings)
    placed = dict(partition_model(layer).values())
    assert {name: placed[f"self_attention.layernorm_qkv.{name}"].runs for name in expected} == expected
    assert placed["self_attention.proj.weight"].runs == ((32, 1),)
    assert placed["layernorm_mlp.fc1_weight"].runs == ((64, 1),)
    assert placed["layernorm_mlp.layer_norm_weight"].runs == ((32, None),)
    assert UNPLACED not in {blocks.role for blocks in placed.values()}
    assert all(placed[name].decays == (parameter.ndim == 2) for name, parameter in layer.named_parameters())


def test_it_trains_layers_converted_after_it_was_built():
    model = tiny.Tiny()
    for block in model.model.blocks:
        block.attn.n_heads = 2
    before, optimizer = dict(partition_model(model).values()), AdamMini(model)
    CALLS.clear()
    weights = tiny.train([tiny.algorithm("te", "delayed")], model, optimizers=optimizer)
    assert CALLS["fp8_gemm"] and dict(partition_model(model).values()) == before
    assert not any(torch.equal(weights[name], start) for name, start in tiny.Tiny().state_dict().items())
