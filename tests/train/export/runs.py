"""Tiny runs to export, and the comparison of an export with the model that was trained."""

import torch
from transformers import AutoModelForCausalLM

from composer_ext.cli.main import app
from composer_ext.train.run import run
from tests.train.models.small_hf import config_of
from tests.train.small import NO_FP8, small

TOKENS = torch.arange(1, 17).view(1, 16) * 37 % 256
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
LORA = "model.peft_config={r: 2, lora_alpha: 6, target_modules: [q_proj, down_proj]}"
SHORT = ("max_duration=2ba", "eval_loader=null", "optimizer.lr=2e-2", "progress_bar=false", "log_to_console=false")
SHORT += ("scheduler=null", "scheduler.name=constant", "global_train_batch_size=2", "model.n_layers=1")


def save_base(folder, family="llama", **keys):
    """A pretrained model of that family, and the overrides that train it."""
    config = config_of(family, **{"vocab_size": 256, "initializer_range": 0.2} | keys)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return ("model=null", f"model={{name: hf_causal_lm, pretrained_model_name_or_path: '{folder}'}}")


def config_for(*overrides, fp8=False):
    return small(*SHORT, *([] if fp8 else [NO_FP8]), *overrides)


def train(*overrides):
    """The trained model's logits."""
    return logits_of(run(config_for(*overrides)).state.model)


def logits_of(composer_model):
    with torch.no_grad():
        return composer_model.eval()({"input_ids": TOKENS})["logits"]


def export(*arguments):
    app(["export", *map(str, arguments)], standalone_mode=False)


def load(folder, **keywords):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(problems.values()), problems
    return model


def assert_same_logits(model, expected, tolerance=2e-5):
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=TOKENS).logits.float(), expected, rtol=tolerance, atol=tolerance)
