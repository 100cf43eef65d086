import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from composer_ext import AdamMini
from composer_ext.optim.partition import UNPLACED, partition_model
from tests.expect import warns
from tests.optim.models import Decoder, backward, hugging_face, train


def by_name(model, *args, **keywords):
    return dict(partition_model(model, *args, **keywords).values())


def true_labels(model, layer, head_size, monkeypatch):
    """Each row's block, found with no knowledge of layouts: number the layer's outputs, and see where they arrive."""
    seen = []

    def attention(query, key, value, *args, **keywords):
        # There is one token. transformers 5 may lay the query heads of a group along the sequence.
        seen.extend(part[0].flatten(0, 1).long() for part in (query, key, value))
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    layer.register_forward_hook(lambda _, __, output: torch.arange(output.shape[-1]).float().expand_as(output))
    model(torch.tensor([[1]]))  # At position 0, rotary embeddings change nothing.
    query, key, value = seen
    assert query.shape[-1] == head_size
    return {frozenset(head.tolist()) for head in [*query, *key]}, set(value.flatten().tolist())


@pytest.mark.parametrize(
    ("kind", "settings", "layer"),
    [
        ("gpt2", {}, "transformer.h.0.attn.c_attn"),
        ("gpt_neox", {"intermediate_size": 8, "rotary_pct": 1.0}, "gpt_neox.layers.0.attention.query_key_value"),
        ("phi3", {"intermediate_size": 8, "num_key_value_heads": 2}, "model.layers.0.self_attn.qkv_proj"),
        ("falcon", {"multi_query": True}, "transformer.h.0.self_attention.query_key_value"),
        (
            "falcon",
            {"new_decoder_architecture": True, "num_kv_heads": 2},
            "transformer.h.0.self_attention.query_key_value",
        ),
        ("gpt_bigcode", {"multi_query": False}, "transformer.h.0.attn.c_attn"),
    ],
)
def test_fused_rows_are_cut_as_the_model_uses_them(kind, settings, layer, monkeypatch):
    model = hugging_face(kind, **settings)
    heads, value_rows = true_labels(model, model.get_submodule(layer), 6, monkeypatch)
    for whole_v, values in [(False, {frozenset([row]) for row in value_rows}), (True, {frozenset(value_rows)})]:
        placed = by_name(model, whole_v=whole_v)
        labels = placed[f"{layer}.weight"].labels()
        assert {frozenset((labels == label).nonzero()[0].tolist()) for label in labels} == heads | values
        assert UNPLACED not in {blocks.role for blocks in placed.values()}


def test_gpt2s_transposed_weights_are_cut_by_output():
    model = hugging_face("gpt2")
    optimizer, weight = AdamMini(model), model.transformer.h[0].mlp.c_fc.weight
    backward(model, 0)
    optimizer.step()
    expected = 0.05 * weight.grad.square().mean(0, keepdim=True)
    assert expected.shape == (1, 96)
    torch.testing.assert_close(optimizer.state[weight]["exp_avg_sq"], expected, atol=0, rtol=1e-5)


def test_cross_attention_fuses_only_k_and_v():
    placed = by_name(hugging_face("gpt2", add_cross_attention=True))
    assert placed["transformer.h.0.crossattention.q_attn.weight"].runs == ((24, 6),)
    assert placed["transformer.h.0.crossattention.c_attn.weight"].runs == ((24, 6), (24, 1))


def test_torchs_own_transformer():
    placed = by_name(nn.TransformerEncoderLayer(8, 2, 16))
    assert placed["self_attn.in_proj_weight"].runs == ((16, 4), (8, 1))
    assert placed["self_attn.out_proj.weight"].runs == ((8, 1),)
    assert {name for name, blocks in placed.items() if blocks.decays} == {
        "self_attn.in_proj_weight",
        "self_attn.out_proj.weight",
        "linear1.weight",
        "linear2.weight",
    }


def test_a_head_size_that_is_not_width_over_heads():
    placed = by_name(hugging_face("qwen3", head_dim=10, num_key_value_heads=1, intermediate_size=8))
    assert placed["model.layers.0.self_attn.q_proj.weight"].runs == ((40, 10),)
    assert placed["model.layers.0.self_attn.k_proj.weight"].runs == ((10, 10),)
    assert placed["model.layers.0.self_attn.q_norm.weight"].runs == ((10, None),)


def test_wrappers_change_nothing():
    model = Decoder()
    plain = by_name(model)
    model.blocks[0].attn.Wqkv = checkpoint_wrapper(model.blocks[0].attn.Wqkv)
    model.blocks[1].attn = torch.compile(model.blocks[1].attn, backend="eager")
    assert by_name(model) == plain


def test_what_it_cannot_place_gets_plain_adam_and_one_warning():
    model = Decoder()
    model.table = nn.Parameter(torch.ones(3, 4))
    for block in model.blocks:
        block.attn.mystery = nn.Linear(12, 12, bias=False)
    with warns("adam-mini-role-unknown", naming="blocks.*.attn.mystery.weight, table") as caught:
        optimizer = AdamMini(model)
        train(model, optimizer, range(2))
    assert len(caught) == 1
    assert optimizer.state[model.table]["exp_avg_sq"].shape == (3, 4)
    with warnings.catch_warnings(action="error"):
        AdamMini(model, partition={"blocks.*.attn.mystery.weight": "row", "table": "element"})


def test_an_unknown_fused_layout_is_not_guessed():
    placed = by_name(hugging_face("codegen", rotary_dim=2))
    assert placed["transformer.h.0.attn.qkv_proj.weight"].role == UNPLACED


def test_overrides_name_layers_parameters_or_ties_and_the_last_wins():
    placed = by_name(Decoder(), {"Wqkv": 10, "blocks.1.attn.Wqkv": "row", "head": "whole", "out_proj.bias": "whole"})
    assert placed["blocks.0.attn.Wqkv.weight"].runs == ((20, 10),)
    assert placed["blocks.1.attn.Wqkv.weight"].runs == ((20, 1),)
    assert placed["embedding.weight"].runs == ((37, None),)
    bias = placed["blocks.0.attn.out_proj.bias"]
    assert bias.runs == ((12, None),) and not bias.decays


def test_verbose_prints_the_partition_once(capsys):
    model = Decoder()
    train(model, AdamMini(model, verbose=True), range(2))
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Wqkv" in line]
    cells = [cell.strip() for cell in line.split("│")[1:-1]]
    assert cells == ["blocks.*.attn.Wqkv.weight", "2", "20 × 12", "QK by head, V by row", "8", "yes"]
