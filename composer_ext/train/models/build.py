"""From the YAML's `model` section to a ComposerModel."""

from importlib.util import find_spec
from typing import Any

import psutil

from composer_ext.core.materialize import materialize
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError, missing_extra
from composer_ext.train.config.model import HFConfig, MPTConfig
from composer_ext.train.models.language_model import LanguageModel
from composer_ext.train.models.mpt import ComposerMPT


def build_model(
    config: MPTConfig | HFConfig,
    *,
    meta: bool,
    weights: bool = True,
    tokenizer: Any = None,
    eos_token_id: int | None = None,
    seed: int = 17,
) -> LanguageModel:
    """With `meta`, no weight is allocated. Without `weights`, none is downloaded: pretrained ones are random."""
    model: LanguageModel
    if isinstance(config, MPTConfig):
        model = ComposerMPT(config, getattr(tokenizer, "eos_token_id", None) if eos_token_id is None else eos_token_id)
    elif find_spec("transformers") is None:
        raise missing_extra("hf_causal_lm", "transformers", "hf")
    elif config.has_lora and find_spec("peft") is None:
        raise missing_extra("LoRA", "peft", "hf")
    else:
        from composer_ext.train.models.hf import ComposerHFCausalLM

        model = ComposerHFCausalLM(config, getattr(tokenizer, "vocab_size", None), weights=weights)
    if not meta:
        require_host_memory(model, whole=True)
        materialize(model, model.initial_tensors(seed), "cpu")
    return model


def require_host_memory(model: LanguageModel, whole: bool) -> None:
    """Sharded or not, each weight is first made whole on the host. The system would kill the process with no word."""
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    largest = max(sizes, key=sizes.__getitem__)
    needed = sum(sizes.values()) if whole else sizes[largest]
    if needed > (memory := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise ComposerExtError(
            f"The model needs {format_size(needed)} of host memory to be built, and there is {format_size(memory)}.",
            f"Its largest weight is {largest}, of shape {tuple(model.get_parameter(largest).shape)}.",
            "Check the sizes under `model`. With `fsdp_config` and `model.init_device: meta` on several ranks, "
            "only one weight at a time is whole.",
            id="model-too-large",
        )
