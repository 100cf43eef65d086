"""A Hugging Face model's config, with the YAML's overrides."""

from collections.abc import Mapping
from os.path import expanduser
from typing import Any

from transformers import AutoConfig, PretrainedConfig

from composer_ext.errors import ComposerExtError, did_you_mean
from composer_ext.train.config.model import HFConfig


def location(settings: HFConfig) -> str:
    """transformers does not expand ~."""
    return expanduser(settings.pretrained_model_name_or_path)  # noqa: PTH111  Path.expanduser may raise.


def load_config(settings: HFConfig) -> PretrainedConfig:
    source = settings.pretrained_model_name_or_path
    try:
        config = AutoConfig.from_pretrained(
            location(settings), trust_remote_code=settings.trust_remote_code, token=settings.use_auth_token or None
        )
    except (OSError, ValueError) as error:
        raise not_loaded(source, error) from None
    if getattr(config, "quantization_config", None):
        raise ComposerExtError(
            f"`{source}` is a quantized model.",
            "Training, in FP8 too, updates unquantized weights.",
            "Name the model that it was made from.",
            id="model-quantized",
        )
    config.use_cache = False
    _override(config, settings.config_overrides, "model.config_overrides")
    return config


def _override(config: PretrainedConfig, overrides: Mapping[str, Any], path: str) -> None:
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise ComposerExtError(
                f"{path}.{key} would have no effect.",
                f"{type(config).__name__} has no such setting.",
                f"Correct or remove it. {did_you_mean(key, config.to_dict())}",
                id="config-override-unknown",
            )
        old = getattr(config, key)
        if isinstance(value, Mapping) and isinstance(old, PretrainedConfig):
            _override(old, value, f"{path}.{key}")
        else:
            setattr(config, key, {**old, **value} if isinstance(value, Mapping) and isinstance(old, Mapping) else value)


def not_loaded(source: str, error: Exception) -> ComposerExtError:
    fix = "Check the name or folder, the model's settings, and for a gated model that HF_TOKEN is set."
    if "trust_remote_code" in str(error):
        fix = "If you trust its code, set model.trust_remote_code=true and COMPOSER_EXT_TRUST_REMOTE_CODE=1."
    return ComposerExtError(
        f"`{source}` does not load as a causal language model.", str(error)[:600].strip(), fix, id="model-load"
    )
