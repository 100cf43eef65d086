"""A Hugging Face model's config, with the YAML's overrides, and the model of that config."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from os.path import expanduser
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from composer_ext.compat.hf import IN_FP32, key_in_file
from composer_ext.errors import ComposerExtError, did_you_mean, warn
from composer_ext.train.config.model import HFConfig

_QUANTIZATION = ("quantization_config", "compression_config", "quantization")


def location(settings: HFConfig) -> str:
    """transformers does not expand ~."""
    return expanduser(settings.pretrained_model_name_or_path)  # noqa: PTH111  Path.expanduser may raise.


def load_config(settings: HFConfig) -> PretrainedConfig:
    source, token = settings.pretrained_model_name_or_path, settings.use_auth_token or None
    try:
        config = AutoConfig.from_pretrained(
            location(settings), trust_remote_code=settings.trust_remote_code, token=token
        )
        if settings.config_overrides:
            saved, _ = PretrainedConfig.get_config_dict(location(settings), token=token)
            config = _overridden(config, saved, settings.config_overrides)
    except ComposerExtError:
        raise
    except Exception as error:  # Each release has its own exceptions for a wrong setting.
        raise _not_loaded(source, error) from None
    for part in (config, config.get_text_config()):
        part.use_cache = settings.config_overrides.get("use_cache", False)
        for key in _QUANTIZATION:
            if settings.pretrained and getattr(part, key, None):
                raise quantized(source, f"Its config has a `{key}`.")
            vars(part).pop(key, None)
    return config


def construct_model(settings: HFConfig, config: PretrainedConfig, attention: str | None) -> Any:
    try:
        return AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, trust_remote_code=settings.trust_remote_code, **IN_FP32
        )
    except (ImportError, OSError, ValueError) as error:
        raise _not_loaded(settings.pretrained_model_name_or_path, error) from error


def _overridden(config: PretrainedConfig, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> PretrainedConfig:
    """As if config.json had these values, so that the constructor derives its other settings from them."""
    keywords = _merged(config, saved, overrides, "model.config_overrides")
    changed = type(config).from_dict(keywords | {"model_type": config.model_type})
    changed.name_or_path = config.name_or_path
    _require_effect(changed, overrides, "model.config_overrides")
    return changed


def _merged(config: Any, saved: Mapping[str, Any], overrides: Mapping[str, Any], path: str) -> dict[str, Any]:
    # A saved file also holds what was derived from its other settings, such as the kind of each layer.
    merged = {key: deepcopy(value) for key, value in saved.items() if not _is_derived(config, saved, key)}
    if "head_dim" in vars(config):
        # Heads keep their width, as with transformers' own keywords, whether or not the file states it.
        merged.setdefault("head_dim", vars(config)["head_dim"])
    for given, value in overrides.items():
        key = key_in_file(config, saved, given)
        if not hasattr(config, given) and key not in saved:
            raise _no_effect(
                f"{path}.{given}",
                f"{type(config).__name__} has no such setting.",
                f"Correct or remove it. {did_you_mean(given, config.to_dict())}",
            )
        old = getattr(config, given, None)
        if isinstance(value, Mapping) and isinstance(old, PretrainedConfig):
            value = _merged(old, saved.get(key) or old.to_dict(), value, f"{path}.{given}")
        elif isinstance(value, Mapping) and isinstance(saved.get(key), Mapping):
            # `type` is the older name of `rope_type`, which would win.
            kept = {name: it for name, it in saved[key].items() if name != "rope_type" or "type" not in value}
            value = {**kept, **value}
        merged[key] = deepcopy(value)
    depth_key = key_in_file(config, saved, "num_hidden_layers")
    for key, value in merged.items():
        by_layer = isinstance(value, list) and ("layer" in key or "pattern" in key)
        if by_layer and depth_key in merged and len(value) == config.num_hidden_layers:
            if len(value) < merged[depth_key]:
                raise ComposerExtError(
                    f"{path} adds layers of no known kind.",
                    f"`{key}` has an entry for each of the {len(value)} layers, in an order of this model's own.",
                    f"Under {path}, also give a `{key}` with {merged[depth_key]} entries.",
                    id="config-override-incomplete",
                )
            merged[key] = value[: merged[depth_key]]
    return merged


def _is_derived(config: PretrainedConfig, saved: Mapping[str, Any], key: str) -> bool:
    """Whether the constructor would give this list, or this null, without being told."""
    if (saved[key] is None or isinstance(saved[key], list)) and hasattr(config, key):
        with suppress(Exception):  # Then it can't do without.
            without = type(config)(**{other: deepcopy(value) for other, value in saved.items() if other != key})
            return getattr(without, key) == getattr(config, key)
    return False


def _require_effect(config: PretrainedConfig, overrides: Mapping[str, Any], path: str) -> None:
    for key, value in overrides.items():
        if not hasattr(config, key):  # The constructor has moved it into another setting.
            continue
        result = getattr(config, key)
        if isinstance(value, Mapping) and isinstance(result, PretrainedConfig):
            _require_effect(result, value, f"{path}.{key}")
        elif result is None and value is not None:
            raise _no_effect(
                f"{path}.{key}",
                f"{type(config).__name__} drops it while another setting is off.",
                "Turn that on too, such as `use_sliding_window` for a window, or remove this one.",
            )
        elif isinstance(result, int | float) and isinstance(value, int | float) and result != value:
            setattr(config, key, value)
    kinds = getattr(config, "layer_types", None)
    if overrides.get("use_sliding_window") and kinds and "sliding_attention" not in kinds:
        warn(
            f"{path}.use_sliding_window gives no layer a window. Only those from `max_window_layers` on get one.",
            id="config-override-idle",
        )


def _no_effect(key: str, cause: str, fix: str) -> ComposerExtError:
    return ComposerExtError(f"{key} would have no effect.", cause, fix, id="config-override-unknown")


def quantized(source: str, sign: str) -> ComposerExtError:
    return ComposerExtError(
        f"`{source}` is a quantized model.",
        f"{sign} Training, in FP8 and with LoRA too, starts from unquantized weights.",
        "Name the model that it was made from, or set model.pretrained=false to start from random weights.",
        id="model-quantized",
    )


def _not_loaded(source: str, error: Exception) -> ComposerExtError:
    fix = "Check the name or folder, the model's settings, and for a gated model that HF_TOKEN is set."
    if "trust_remote_code" in str(error):
        fix = "If you trust its code, set model.trust_remote_code=true and COMPOSER_EXT_TRUST_REMOTE_CODE=1."
    return ComposerExtError(
        f"`{source}` does not load as a causal language model.", str(error)[:600].strip(), fix, id="model-load"
    )
