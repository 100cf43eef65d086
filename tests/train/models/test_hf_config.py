"""The model that a folder and its overrides give, held against what transformers builds and loads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from composer_ext.compat.hf import IS_5
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_config import load_config
from tests.expect import raises, warns
from tests.train.models.small import tokens
from tests.train.models.small_hf import SIZES, build, config_of

WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def overridden(folder, **overrides):
    return load_config(HFConfig(pretrained_model_name_or_path=str(folder), config_overrides=overrides))


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


@pytest.mark.parametrize(
    ("family", "saved", "overrides"),
    [
        ("qwen2", {}, WINDOW),
        ("qwen2", {}, {"num_hidden_layers": 2}),
        ("qwen2", WINDOW, {"use_sliding_window": False}),
        ("gemma2", {"num_hidden_layers": 3}, {"num_hidden_layers": 2}),
        ("gpt2", {}, {"num_hidden_layers": 2}),
        ("llama", {}, {"rope_scaling": LINEAR}),
        ("llama", {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR | {"factor": 8.0}}),
    ],
)
def test_overrides_give_the_model_of_a_config_made_with_them(tmp_path, family, saved, overrides):
    config_of(family, initializer_range=0.2, **saved).save_pretrained(tmp_path)
    ours, batch = build(tmp_path, pretrained=False, config_overrides=overrides).eval(), tokens()
    config = config_of(family, **saved | overrides)
    theirs = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    theirs.load_state_dict(ours.model.state_dict())
    torch.testing.assert_close(ours(batch)["loss"], theirs(**batch).loss)


def test_a_window_that_would_stay_off_is_reported(tmp_path):
    config_of("qwen2").save_pretrained(tmp_path)
    with raises("config-override-unknown", "use_sliding_window"):
        overridden(tmp_path, sliding_window=4)
    with warns("config-override-idle", "max_window_layers"):
        overridden(tmp_path, use_sliding_window=True)
    assert overridden(tmp_path, use_sliding_window=True, max_window_layers=0).sliding_window == 4096


def test_layers_in_an_order_of_the_models_own(tmp_path):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    config_of("gemma2", num_hidden_layers=3, layer_types=kinds).save_pretrained(tmp_path)
    assert overridden(tmp_path, num_hidden_layers=2).layer_types == kinds[:2]
    assert overridden(tmp_path, num_hidden_layers=6, layer_types=2 * kinds).layer_types == 2 * kinds
    with raises("config-override-incomplete", "layer_types"):
        overridden(tmp_path, num_hidden_layers=4)


def test_nested_overrides_and_the_width_of_heads(tmp_path):
    AutoConfig.for_model("gemma3", text_config=SIZES).save_pretrained(tmp_path)
    text = overridden(tmp_path, text_config={"num_hidden_layers": 7}).text_config
    assert (text.hidden_size, len(text.layer_types), text.use_cache) == (32, 7, False)
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "rope_theta": 5.0}))
    config = overridden(tmp_path, hidden_size=64, rope_theta=7.0)
    assert (config.head_dim, config.rope_parameters["rope_theta"] if IS_5 else config.rope_theta) == (16, 7.0)


def test_a_stored_head_under_a_config_that_ties_it(tmp_path, recwarn):
    model = AutoModelForCausalLM.from_config(config_of("llama"))
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with warns("tied-head", "lm_head.weight"):
        ours = build(tmp_path).model
    torch.testing.assert_close(ours.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
    kept = build(tmp_path, config_overrides={"tie_word_embeddings": False}).model
    assert torch.equal(kept.lm_head.weight, model.lm_head.weight)

    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, tmp_path / "model.safetensors"
    )
    tied = build(tmp_path).model
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    assert not [it for it in recwarn if "tied-head" in str(it.message)]


def test_stored_weights_that_the_model_has_no_place_for_are_reported(tmp_path):
    AutoModelForCausalLM.from_config(config_of("llama")).save_pretrained(tmp_path)
    path, layer = tmp_path / "model.safetensors", "model.layers.0.self_attn"
    more = {f"{layer}.q_proj.bias": torch.ones(32), f"{layer}.rotary_emb.inv_freq": torch.ones(8)}
    save_file({key: value.clone() for key, value in load_file(path).items()} | more, path, {"format": "pt"})
    with warns("weights-unused", f"`{layer}.q_proj.bias` in"):
        build(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_quantized_weights_are_refused_with_or_without_a_word_in_the_config(tmp_path, dtype):
    AutoModelForCausalLM.from_config(config_of("llama")).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({key: it.to(dtype) if "q_proj" in key else it.clone() for key, it in load_file(path).items()}, path)
    with raises("model-quantized", "q_proj"):
        build(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with raises("model-quantized", "quantization_config"):
        build(tmp_path, meta=True)
    assert "quantization_config" not in build(tmp_path, pretrained=False).config.to_dict()
