"""The loading rules are held against transformers' own loading in tests/train/models/test_hf_adapter.py too."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM

from composer_ext.compat import hf, hf_files
from tests.train.models.small_hf import config_of


def test_the_type_and_the_attention_of_a_new_model():
    config = config_of("llama", torch_dtype="bfloat16")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", **hf.IN_FP32)
    assert (model.dtype, hf.attention_in_use(model.config)) == (torch.float32, "eager")


@pytest.mark.skipif(not hf.IS_5, reason="Only transformers 5 has settings for single layers.")
def test_a_setting_that_some_layers_override():
    config = AutoConfig.for_model("gemma4_text", head_dim=32)
    assert (hf.whole_model_setting(config, "head_dim"), hf.whole_model_setting(config, "other")) == (32, None)


def test_a_mask_function_is_told_the_queries():
    seen = []
    AttentionInterface.register("compat_test", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("compat_test", lambda **arguments: seen.append(hf.queries_of_mask(arguments)))
    AutoModelForCausalLM.from_config(config_of("llama"), attn_implementation="compat_test")(torch.ones(2, 5).long())
    assert seen == [(5, torch.device("cpu"))]


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_the_file_layout_is_that_of_save_pretrained(tmp_path, family):
    model = AutoModelForCausalLM.from_config(config_of(family))
    model.save_pretrained(tmp_path)
    state, saved = dict(model.state_dict()), load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(hf_files.to_file_layout(model, state), saved, rtol=0, atol=0)
    stored = hf_files.from_file_layout(model, {key: tensor.clone for key, tensor in saved.items()})
    torch.testing.assert_close({name: it.read() for name, it in stored.items()}, state, rtol=0, atol=0)
