"""How peft arranges a model with LoRA, which it has no public names for. This imports no peft, which is optional."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

ADAPTER = "default"
# The start of each key in an adapter's file.
FILE_PREFIX = "base_model.model."
_WRAPPERS = re.compile(rf"\.(base_layer|original_module|modules_to_save\.{ADAPTER})(?=\.|$)")


def plain_name(name: str) -> str:
    """What a tensor of the base model, or the trained copy of one, is called in the model without LoRA."""
    return _WRAPPERS.sub("", name)


def adapter_parts(layer: nn.Module) -> list[nn.Module]:
    """What peft has added around a layer's `base_layer`: nothing, for a module that is no such wrapper."""
    if "base_layer" not in dict(layer.named_children()):
        return []
    return [getattr(layer, name) for name in getattr(layer, "adapter_layer_names", ())]


def replaced_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The originals of `modules_to_save`, which stay in the model and never run."""
    return (module for name, module in model.named_modules() if name.endswith(".original_module"))


def running_module(module: Any) -> Any:
    """The trained copy of a module in `modules_to_save`, and otherwise the module itself."""
    return module.modules_to_save[ADAPTER] if hasattr(module, "original_module") else module


def skip_input_cast(layer: Any) -> None:
    """peft widens each input to the adapter's fp32, only for autocast to narrow it again."""
    layer.cast_input_dtype_enabled = False
