"""Each MPT becomes one of transformers' own models with the same logits, or is refused."""

from pathlib import Path

import pytest
import torch

from composer_ext.train.config.load import SHIPPED, load_config
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.export.description import Description
from composer_ext.train.export.destination import local_folder
from composer_ext.train.export.mpt import equivalent_config
from composer_ext.train.export.writing import ModelExport
from composer_ext.train.models.build import build_model
from tests.expect import raises
from tests.train.export.runs import assert_same_logits, load, logits_of

SIZES = {"d_model": 24, "n_heads": 6, "n_layers": 2, "vocab_size": 256, "max_seq_len": 16}
GROUPED = {"attn_type": "grouped_query_attention", "kv_n_heads": 2}
ROPE = {"rope": True, "rope_theta": 50}
LLAMA3 = {"type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 2}
GATED = {"ffn_type": "mptglu", "ffn_act_fn": {"name": "silu"}}
RMS = {"norm_type": "rmsnorm", "norm_eps": 0.1}


def scaled(**keys):
    return ROPE | {"rope_impl": "hf", "rope_hf_config": keys}


def mpt(attention=None, ffn=None, **keys):
    return MPTConfig(**SIZES, attn_config={"attn_impl": "torch", **(attention or {})}, ffn_config=ffn or {}, **keys)


CASES = [
    ("opt", mpt(ffn={"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}})),
    ("opt", mpt(GROUPED | {"softmax_scale": 0.9}, no_bias=True, logit_scale=0.3, tie_word_embeddings=False)),
    ("opt", mpt({"fused_qkv": False}, {"ffn_act_fn": {"name": "quick_gelu"}}, logit_scale="inv_sqrt_d_model")),
    ("mpt", mpt(GROUPED | {"alibi": True, "clip_qkv": 0.5, "softmax_scale": 0.9}, no_bias=True, norm_eps=0.1)),
    ("mpt", mpt({"alibi": True, "fused_qkv": False}, no_bias=True, tie_word_embeddings=False, logit_scale=2)),
    ("llama", mpt(GROUPED | scaled(**LLAMA3, original_max_position_embeddings=8), GATED, no_bias=True, **RMS)),
    ("llama", mpt(scaled(type="linear", factor=2), GATED, attention_bias=False, head_dim=8, **RMS)),
    ("llama", mpt(scaled(type="dynamic", factor=2), GATED, no_bias=True, attention_bias=True, **RMS)),
    ("mistral", mpt(ROPE | {"sliding_window_size": 3}, GATED, no_bias=True, head_dim=8, **RMS)),
    ("arcee", mpt(ROPE | {"attn_type": "multiquery_attention"}, {"ffn_act_fn": {"name": "mish"}}, **RMS)),
    ("stablelm", mpt(GROUPED | scaled(type="linear", factor=2), GATED, no_bias=True, attention_bias=True)),
    ("starcoder2", mpt(GROUPED | ROPE | {"sliding_window_size": 0}, {"ffn_hidden_size": 40}, norm_eps=0.1)),
    ("starcoder2", mpt(scaled(type="linear", factor=2), {"ffn_act_fn": {"name": "leaky_relu"}}, no_bias=True)),
]


@pytest.mark.parametrize(("family", "config"), CASES, ids=[family for family, _ in CASES])
def test_the_logits_are_the_same(family, config):
    model = build_model(config, meta=False)
    for parameter in model.parameters():  # Biases and norms too, which start as zeros and ones.
        torch.nn.init.normal_(parameter, std=0.4)
    weights = {name: tensor.detach for name, tensor in model.model.state_dict().items()}
    with local_folder(Path("out")) as put:
        ModelExport(Description({}, mpt=config), None, in_fp8=False).write(weights, put)
    exported = load("out")
    assert exported.config.model_type == family
    assert_same_logits(exported, logits_of(model))


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (mpt({"qk_ln": True}), "model.attn_config.qk_ln: true"),
        (mpt(ROPE, final_logit_softcapping=5), "model.final_logit_softcapping: 5"),
        (mpt(learned_pos_emb=False), "model.learned_pos_emb: false"),
        (mpt(norm_type="rmsnorm"), "model.norm_type: rmsnorm"),
        (mpt(norm_eps=1e-6), "model.norm_eps"),
        (mpt({"alibi": True}), "model.no_bias: false"),
        (mpt({"alibi": True, "alibi_bias_max": 16}, no_bias=True), "model.attn_config.alibi_bias_max"),
        (mpt(ROPE | {"alibi": True}), "model.attn_config.alibi: true"),
        (mpt(ROPE | {"rope_dail_config": {"type": "xpos"}}), "xpos"),
        (mpt(ROPE | {"clip_qkv": 2}), "model.attn_config.clip_qkv"),
        (mpt(ffn={"ffn_act_fn": {"name": "elu"}}), "elu"),
    ],
)
def test_a_refusal_names_the_setting(config, setting):
    with raises("export-mpt-unsupported", naming=setting):
        equivalent_config(config)


def test_every_shipped_mpt_exports():
    names = ["quickstart", *(file.stem for file in SHIPPED.glob("mpt-*.yaml"))]
    assert {equivalent_config(load_config(name).model).model_type for name in names} == {"opt"}
