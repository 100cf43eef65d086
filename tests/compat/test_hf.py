"""The loading rules are held against transformers' own loading in tests/train/models/test_hf.py too."""

import torch
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

from composer_ext.compat import hf
from tests.train.models.small_hf import config_of


def test_the_type_and_the_attention_of_a_new_model():
    config = config_of("llama", torch_dtype="bfloat16")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", **hf.IN_FP32)
    assert (model.dtype, hf.attention_in_use(model.config)) == (torch.float32, "eager")


def test_a_mask_function_is_told_the_queries():
    seen = []
    AttentionInterface.register("compat_test", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("compat_test", lambda **arguments: seen.append(hf.queries_of_mask(arguments)))
    AutoModelForCausalLM.from_config(config_of("llama"), attn_implementation="compat_test")(torch.ones(2, 5).long())
    assert seen == [(5, torch.device("cpu"))]


def test_a_mixtures_files_give_its_state_dict(tmp_path):
    model = AutoModelForCausalLM.from_config(config_of("mixtral"))
    model.save_pretrained(tmp_path)
    stored = {key: tensor.clone for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    loaded = {name: read() for name, read in hf.by_model_names(model, stored).items()}
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)
