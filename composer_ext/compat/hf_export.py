"""What an export needs of transformers that it keeps private, or has changed between versions 4 and 5."""

from typing import Any

from composer_ext.compat.hf import IN_FP32


def set_stored_dtype(config: Any, name: str) -> None:
    """In the config, and in those of a multimodal model's parts. transformers 5 renamed the attribute."""
    [attribute] = IN_FP32
    for part in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        setattr(part, attribute, name)


def never_quantized(model: Any) -> list[str]:
    """Parts of the names of modules that transformers' quantizers skip, whatever the config lists."""
    return list(model._keep_in_fp32_modules or [])


def always_in_fp32(model: Any) -> list[str]:
    """Parts of the names of tensors that transformers loads in fp32 beside weights in 16 bits. 4.51 has none."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or [])
