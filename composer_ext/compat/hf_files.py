"""transformers' rules for the tensors in a model's files.

Its public ways to apply them, `from_pretrained` and `save_pretrained`, hold the whole model at once. Version 4 only
renames tensors. Version 5 also stacks and splits them, such as a mixture's experts.
"""

import re
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.compat.hf import IS_5


class Stored(NamedTuple):
    """One of a model's tensors: the keys in the files that it is made from, and a function that makes it."""

    keys: list[str]
    read: Reader


def from_file_layout(model: Any, readers: Mapping[str, Reader]) -> dict[str, Stored]:
    """By the model's names. Nothing is read yet."""
    if IS_5:
        return _converted(model, readers)
    names = model._get_key_renaming_mapping(list(readers), model._checkpoint_conversion_mapping)
    return {name: Stored([key], readers[key]) for key, name in names.items()}


def to_file_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if IS_5:
        return import_module("transformers.core_model_loading").revert_weight_conversion(model, tensors)

    def key_of(name: str) -> str:
        # Each rule replaces the start of a key, in multimodal models whose modules have moved.
        for pattern, start in model._checkpoint_conversion_mapping.items():
            if name.startswith(start):
                return re.sub(r"\^|\(.*\)", "", pattern) + name.removeprefix(start)
        return name

    return model._fix_state_dict_keys_on_save({key_of(name): tensor for name, tensor in tensors.items()})


def expected_leftovers(model: Any) -> re.Pattern[str]:
    """The keys of a file that transformers passes over without a word, such as buffers that it once saved."""
    patterns = [r"rotary_emb\.inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    buffers = (name.removeprefix(f"{model.base_model_prefix}.") for name, _ in model.named_buffers())
    return re.compile("|".join([*patterns, *(f"{re.escape(name)}$" for name in buffers)]))


def _converted(model: Any, readers: Mapping[str, Reader]) -> dict[str, Stored]:
    loading = import_module("transformers.core_model_loading")
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_for = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    stored: dict[str, Stored] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(readers, key=loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            stored[key] = Stored([key], readers[key])
        elif pattern is None:
            stored[name] = Stored([key], readers[key])
        else:
            parts.setdefault(name, []).append((key, pattern))

    def convert(converter: Any, first_name: str, name: str) -> Tensor:
        converter = deepcopy(converter)
        for key, pattern in parts[first_name]:
            converter.add_tensor(first_name, key, pattern, readers[key])
        value = converter.convert(first_name, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for first_name, sources in parts.items():
        converter = converter_for[sources[0][1]]
        for target in converter.target_patterns:
            name = first_name.replace(converter.target_patterns[0], target)
            stored[name] = Stored([key for key, _ in sources], partial(convert, converter, first_name, name))
    return stored
