import pytest

from composer_ext.core.unsupported import FOUNDRY_ROUTE
from composer_ext.core.validation import Section, validate
from composer_ext.optim.options import OptimizerConfig
from composer_ext.train.config.model import ModelConfig, MPTConfig
from composer_ext.train.models.build import build_model
from tests.expect import raises
from tests.train.models.small import SIZES


class Run(Section):
    model: ModelConfig | None = None
    optimizer: OptimizerConfig | None = None


def mpt(**keys):
    return {"model": {"name": "mpt_causal_lm", **SIZES, **keys}}


@pytest.mark.parametrize(
    ("given", "key", "advice"),
    [
        ({"model": {"name": "hf_t5", "pretrained": True}}, "model.name", FOUNDRY_ROUTE),
        ({"model": {"name": "mpt_casual_lm"}}, "model.name", "`mpt_causal_lm`"),
        ({"model": {"name": "hf_causal_lm", "load_in_8bit": True}}, "model.load_in_8bit", FOUNDRY_ROUTE),
        (mpt(ffn_config={"ffn_type": "mb_dmoe", "moe_top_k": 2}), "model.ffn_config.ffn_type", FOUNDRY_ROUTE),
        (mpt(ffn_config={"ffn_type": "te_ln_mlp"}), "model.ffn_config.ffn_type", "`mptmlp`"),
        (mpt(attn_config={"attn_impl": "triton"}), "model.attn_config.attn_impl", "`flash`"),
        (mpt(block_overrides={"order": []}), "model.block_overrides", FOUNDRY_ROUTE),
        (mpt(attn_config={"alibbi": True}), "model.attn_config.alibbi", "`alibi`"),
        (mpt(attn_config={"kv_n_heads": 2}), "model.attn_config.kv_n_heads", "grouped_query_attention"),
        (mpt(n_heads=5), "model.n_heads", "48"),
        (mpt(logit_scale="sqrt"), "model.logit_scale", "inv_sqrt_d_model"),
        (mpt(init_config={"name": "xavier_normal_"}), "model.init_config.init_gain", "xavier"),
        (mpt(init_config={"init_std": 0.02}), "model.init_config.init_std", "baseline_"),
        (
            mpt(attn_config={"rope": True, "rope_hf_config": {"type": "linear", "factor": 2}}),
            "model.attn_config.rope_hf_config",
            "rope_impl: hf",
        ),
        ({"optimizer": {"name": "decoupled_lionw", "eps": 1e-8}}, "optimizer.eps", "decoupled_lionw"),
        ({"optimizer": {"name": "decoupled_sgdw"}}, "optimizer.lr", "decoupled_sgdw"),
        ({"optimizer": {"name": "clip_lion"}}, "optimizer.name", FOUNDRY_ROUTE),
        ({"optimizer": {"name": "adam_mini", "partition": {"*": "rows"}}}, "optimizer.partition.*", "`row`"),
        ({"optimizer": {"name": "decoupled_adamw", "disable_grad": "*wte"}}, "optimizer.disable_grad.0", ""),
    ],
)
def test_what_cannot_run_is_refused_under_its_key_with_a_way_on(given, key, advice):
    with raises("settings") as caught:
        validate(Run, given)
    assert advice in dict(caught.value.problems)[key]


@pytest.mark.parametrize("fc_type", ["te", {"name": "te"}])
def test_fc_type_te_builds_plain_layers_for_fp8_ckpt_to_convert(fc_type):
    config = validate(Run, mpt(fc_type=fc_type, attn_config=None, use_cache=False)).model
    assert config.fc_type == "te"
    assert type(build_model(config, meta=True).model.transformer.blocks[0].attn.Wqkv).__module__.startswith("torch.nn")


def test_a_model_larger_than_the_machines_memory_is_refused():
    with raises("model-too-large", naming="wte"):
        build_model(MPTConfig(**SIZES | {"vocab_size": 10**12}), meta=False)
