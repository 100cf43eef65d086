"""Small Hugging Face models."""

from transformers import AutoConfig

from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.build import build_model

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SPECIAL = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"final_logit_softcapping": 0.5},
    "gemma3_text": {"final_logit_softcapping": 0.5},
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
}


def config_of(family, **keys):
    config = AutoConfig.for_model(family, **SIZES | SPECIAL.get(family, {}) | keys)
    for key, value in {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}.items():
        if key in vars(config) and key not in keys:
            setattr(config, key, value)
    return config


def build(folder, *, meta=False, build_keys=None, **keys):
    return build_model(HFConfig(pretrained_model_name_or_path=str(folder), **keys), meta=meta, **(build_keys or {}))


def from_config(folder, family="llama", config_keys=None, **keys):
    config_of(family, **(config_keys or {})).save_pretrained(folder)
    return build(folder, pretrained=False, **keys)
