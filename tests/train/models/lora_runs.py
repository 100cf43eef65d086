"""Settings for short runs with LoRA, through the real train path."""

import torch
from transformers import AutoModelForCausalLM

from tests.parallel.jobs import settings
from tests.train.models.small_hf import config_of

SIZES = {"vocab_size": 257, "num_hidden_layers": 2, "initializer_range": 0.1}
MODES = {"none": {"targets": "none"}, "non-reentrant": {"reentrant": False}, "reentrant": {"reentrant": True}}


def save_llama(folder, **sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of("llama", **SIZES | sizes))
    model.save_pretrained(folder)
    return model


def lora_run(folder, lora=(), **keys):
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "init_device": "meta"}
    keys.setdefault("max_duration", "2ba")
    return settings(model=model | {"peft_config": {"r": 16, "target_modules": "all-linear", **dict(lora)}}, **keys)
