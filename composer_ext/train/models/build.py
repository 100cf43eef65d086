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
    """With `meta`, no weight is allocated or downloaded. Without `weights`, pretrained ones are drawn at random."""
    model: LanguageModel
    if isinstance(config, MPTConfig):
        model = ComposerMPT(config, getattr(tokenizer, "eos_token_id", None) if eos_token_id is None else eos_token_id)
    elif find_spec("transformers") is None:
        raise missing_extra("hf_causal_lm", "transformers", "hf")
    else:
        from composer_ext.train.models.hf import ComposerHFCausalLM

        model = ComposerHFCausalLM(config, getattr(tokenizer, "vocab_size", None), weights=weights)
    if not meta:
        _require_room(model)
        materialize(model, model.initial_tensors(seed), "cpu")
    return model


def _require_room(model: LanguageModel) -> None:
    needed = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if needed > (memory := psutil.virtual_memory().total):
        name, largest = max(model.named_parameters(), key=lambda item: item[1].numel())
        raise ComposerExtError(
            f"The model's weights take {format_size(needed)}, and this machine has {format_size(memory)} of memory.",
            f"The largest is {name}, of shape {list(largest.shape)}.",
            "Check the model's sizes, such as vocab_size. With `fsdp_config` and model.init_device=meta on several "
            "devices, each builds only its part.",
            id="model-too-large",
        )
