"""A LoRA run's weights, with the adapters merged into them or the adapters alone. Nothing here needs peft."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.compat.hf_peft import ADAPTER, adapter_parts, plain_name
from composer_ext.compat.hf_peft_export import factor_names, is_replaced
from composer_ext.train.config.run import RunConfig


@dataclass(frozen=True)
class Adapters:
    config: dict[str, Any]
    """adapter_config.json."""
    scaling: dict[str, float]
    """What each adapted layer multiplies its adapter's output by."""
    transposed: list[str]
    """The adapted layers whose weight has a row for each input: embeddings, and GPT-2's."""
    trained: dict[str, list[int]]
    """The shapes of the adapters' tensors, and of those of the base model that train too."""
    base_changed_by: list[str]
    """The YAML's keys that may have made the base model differ from the one that `config` names."""


def adapters_of(config: RunConfig, model: Any) -> Adapters:
    layers = {name: layer for name, layer in model.model.named_modules() if adapter_parts(layer)}
    settings = model.settings
    changes = {
        "model.pretrained": not settings.pretrained,
        "model.config_overrides": settings.config_overrides,
        "model.allow_embedding_resizing": settings.allow_embedding_resizing,
        "model.pretrained_lora_id_or_path": model.lora.replaces_frozen_weights(model.model),
        "load_path": config.load_path,
    }
    return Adapters(
        model.get_metadata()["model"]["peft_config"]["content"] | {"inference_mode": True},
        {name: layer.scaling[ADAPTER] for name, layer in layers.items()},
        [name for name, layer in layers.items() if layer.lora_embedding_A or layer.fan_in_fan_out],
        {name: list(it.shape) for name, it in model.model.named_parameters() if it.requires_grad},
        [key for key, changed in changes.items() if changed],
    )


def changed_weights(adapters: Adapters) -> set[str]:
    """The plain names of the weights that differ from the base model's once the adapters are merged."""
    return {*(f"{layer}.weight" for layer in adapters.scaling), *map(plain_name, adapters.trained)}


def merged(adapters: Adapters, weights: Mapping[str, Reader]) -> dict[str, Reader]:
    """By their names in the model without LoRA."""
    plain = {plain_name(name): read for name, read in weights.items() if not is_replaced(name)}
    for layer, scaling in adapters.scaling.items():
        if (base := plain.get(f"{layer}.weight")) is not None:
            down, up = (plain.pop(name) for name in factor_names(layer, adapters.trained))
            plain[f"{layer}.weight"] = partial(_sum, base, down, up, scaling, layer in adapters.transposed)
    return plain


def _sum(base: Reader, down: Reader, up: Reader, scaling: float, transposed: bool) -> Tensor:
    left, right = (down().T, up().T) if transposed else (up(), down())
    return base().addmm(left, right, alpha=scaling)
