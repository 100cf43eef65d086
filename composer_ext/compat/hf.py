"""What differs between transformers 4 and 5, and the names that it keeps private."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

Reader = Callable[[], Tensor]

_IS_5 = Version(transformers.__version__).major >= 5
# transformers 5 renamed this argument of its constructors.
IN_FP32 = {"dtype" if _IS_5 else "torch_dtype": torch.float32}


def attention_in_use(config: Any) -> str:
    """transformers has no public name for the implementation that it settled on."""
    return config._attn_implementation


def queries_of_mask(arguments: Mapping[str, Any]) -> tuple[int, torch.device]:
    """From the arguments of a mask function: how many queries there are, and where."""
    # Early releases of transformers 5 still pass the positions, as 4 does.
    if "cache_position" in arguments and "q_length" not in arguments:
        return arguments["cache_position"].shape[0], arguments["cache_position"].device
    return arguments["q_length"], arguments["device"]


def by_model_names(model: Any, stored: Mapping[str, Reader]) -> dict[str, Reader]:
    """From a reader for each key in a model's files to one for each name in the model.

    transformers 5 renames, stacks and splits tensors as it loads them, such as a mixture's experts. Its public way
    to do that holds the whole model at once, so its rules are applied here to one tensor at a time.
    """
    if not _IS_5:
        return dict(stored)
    from transformers import conversion_mapping, core_model_loading  # type: ignore[attr-defined]

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    converter_for = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    readers: dict[str, Reader] = {}
    parts: dict[str, list[tuple[str, str, Reader]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            readers[key] = stored[key]
        elif pattern is None:
            readers[name] = stored[key]
        else:
            parts.setdefault(name, []).append((key, pattern, stored[key]))

    def convert(converter: Any, first_name: str, name: str) -> Tensor:
        converter = deepcopy(converter)
        for key, pattern, read in parts[first_name]:
            converter.add_tensor(first_name, key, pattern, read)
        value = converter.convert(first_name, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for first_name, ((_, pattern, _), *_) in parts.items():
        converter = converter_for[pattern]
        for target in converter.target_patterns:
            name = first_name.replace(converter.target_patterns[0], target)
            readers[name] = partial(convert, converter, first_name, name)
    return readers
