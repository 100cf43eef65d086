"""What differs between transformers 4 and 5, and the names that it keeps private."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version

IS_5 = Version(transformers.__version__).major >= 5
# transformers 5 renamed this argument of its constructors.
IN_FP32 = {"dtype" if IS_5 else "torch_dtype": torch.float32}
# Given a config that ties two weights and files that hold them apart, only transformers 5 believes the files.
UNTIES_WHAT_DIFFERS = IS_5


def key_in_file(config: Any, saved: Mapping[str, Any], key: str) -> str:
    """What a saved config calls a setting. Families have aliases, and transformers 5 renamed the rotary settings."""
    if IS_5 and key in (rotary := ("rope_scaling", "rope_parameters")):
        return next((name for name in rotary if saved.get(name)), key)
    return config.attribute_map.get(key, key)


def whole_model_setting(config: Any, key: str) -> Any:
    """None where there is none. transformers 5 refuses to read a setting that some layers override, as in Gemma 4."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def attention_in_use(config: Any) -> str:
    """transformers has no public name for the implementation that it settled on."""
    return config._attn_implementation


def queries_of_mask(arguments: Mapping[str, Any]) -> tuple[int, torch.device]:
    """From the arguments of a mask function: how many queries there are, and where."""
    # Early releases of transformers 5 still pass the positions, as 4 does.
    if "cache_position" in arguments and "q_length" not in arguments:
        return arguments["cache_position"].shape[0], arguments["cache_position"].device
    return arguments["q_length"], arguments["device"]
