"""Adam-mini's partition: each parameter's role, read from the layer that owns it and the module around that."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rich.table import Table
from torch import Tensor, nn

from composer_ext.console import table
from composer_ext.core.selectors import match_globs
from composer_ext.errors import ComposerExtError
from composer_ext.optim.attention_layout import head_runs, is_attention, projection_kind
from composer_ext.optim.blocks import Blocks, Run
from composer_ext.optim.expert_layout import mixture_blocks

UNPLACED = "unplaced: plain Adam"
# What torch's checkpoint wrapper and torch.compile add to the names of the modules inside them.
_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")
# peft wraps a layer, and keeps the layer itself and each adapter's tensors under these names.
_IN_LORA_LAYER = re.compile(r"(?P<layer>.+)\.(?P<part>base_layer|lora_\w+)\.(?:[^.]+\.)?[^.]+")


class Placed(NamedTuple):
    name: str
    blocks: Blocks


def partition_model(
    model: nn.Module, overrides: Mapping[str, str | int] | None = None, whole_v: bool = False
) -> dict[Tensor, Placed]:
    """The blocks of every parameter. A tied parameter goes by its first name, and is overridden by any."""
    modules = {_unwrapped(name): module for name, module in model.named_modules(remove_duplicate=False)}
    parameters: dict[str, Tensor] = {
        _unwrapped(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    placed: dict[Tensor, Placed] = {}
    in_mixtures = mixture_blocks(model)
    for name, parameter in parameters.items():
        if parameter not in placed:
            placed[parameter] = Placed(name, in_mixtures.get(parameter) or _place(name, parameter, modules, whole_v))

    # A layer's name stands for its weight.
    targets = parameters | {name.removesuffix(".weight"): parameter for name, parameter in parameters.items()}
    for glob, split in (overrides or {}).items():
        for target in sorted(match_globs([glob], targets, "adam_mini's `partition`")):
            name, blocks = placed[parameter := targets[target]]
            placed[parameter] = Placed(name, _overridden(name, parameter, blocks, split))
    return placed


def partition_table(placed: Mapping[Tensor, Placed]) -> Table:
    """One line for all the parameters that differ only in the index of their layer."""
    lines = defaultdict(list)
    for parameter, (name, blocks) in placed.items():
        if parameter.requires_grad:
            lines[without_indices(name), tuple(parameter.shape), blocks].append(name)
    rows = [
        (
            pattern if len(names) > 1 else names[0],
            len(names),
            " × ".join(map(str, shape)),
            blocks.role,
            blocks.count(shape),
            "yes" if blocks.decays else "no",
        )
        for (pattern, shape, blocks), names in lines.items()
    ]
    return table("Adam-mini's partition", ("Parameter", "Count", "Shape", "Role", "Blocks", "Decay"), rows)


def without_indices(name: str) -> str:
    return re.sub(r"(?<![^.])[0-9]+(?=\.)", "*", name)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _place(name: str, parameter: Tensor, modules: Mapping[str, nn.Module], whole_v: bool) -> Blocks:
    path, _, leaf = name.rpartition(".")
    owner, shape = modules[path], parameter.shape
    if len(shape) == 1 and "bias" in leaf:
        return Blocks("bias: by element", decays=False)
    if len(shape) == 1 and leaf == "sinks":
        return Blocks("attention sinks: by head", decays=False)
    if (lora := _IN_LORA_LAYER.fullmatch(name)) and (
        blocks := _place_in_lora_layer(lora["layer"], lora["part"], shape, modules, whole_v)
    ):
        return blocks
    if len(shape) == 2 and isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return Blocks("embedding: by row", (Run(shape[0], 1),))
    if len(shape) == 2 and isinstance(owner, nn.MultiheadAttention):
        return _place_projection(leaf.removesuffix("_weight"), owner, shape, 0, whole_v)
    if len(shape) == 2 and (axis := output_axis(owner)) is not None:
        parent, _, layer = path.rpartition(".")
        # Transformer Engine keeps several projections in one layer, as query_weight, key_weight and so on.
        projection = leaf.removesuffix("_weight") if leaf.endswith("_weight") else layer
        return _place_projection(projection, modules[parent], shape, axis, whole_v)
    if shape and (leaf == "layer_norm_weight" or "norm" in type(owner).__name__.lower()):
        return Blocks("norm: whole", (Run(shape[0], None),), decays=False)
    return Blocks(UNPLACED, decays=len(shape) > 1)


def _place_in_lora_layer(
    path: str, part: str, shape: tuple[int, ...], modules: Mapping[str, nn.Module], whole_v: bool
) -> Blocks | None:
    """B's rows are the outputs of the layer that it adapts, and are cut as that layer's are."""
    base = modules.get(f"{path}.base_layer", modules[path])
    if part in ("base_layer", "lora_B") and len(shape) == 2 and (axis := output_axis(base)) is not None:
        parent, _, layer = path.rpartition(".")
        blocks = _place_projection(layer, modules[parent], base.get_parameter("weight").shape, axis, whole_v)
        if part == "base_layer":
            return blocks
        if blocks.runs:
            return replace(blocks, role=f"LoRA B, {blocks.role}", axis=0)
    if part == "lora_magnitude_vector":
        return Blocks("LoRA magnitude: by element", decays=False)
    if part in ("lora_embedding_A", "lora_embedding_B"):
        return Blocks("LoRA of an embedding: by element")
    if part in ("lora_A", "lora_B") and len(shape) == 2:
        return Blocks(f"LoRA {part[-1]}: by row", (Run(shape[0], 1),))
    return None


def output_axis(layer: nn.Module) -> int | None:
    """The dimension of a linear layer's weight that counts its outputs; None for any other layer."""
    classes = type(layer).__mro__
    if any(cls.__name__ == "Conv1D" for cls in classes):  # GPT-2's linear layer.
        return 1
    if isinstance(layer, nn.Linear) or any(cls.__module__.startswith("transformer_engine.") for cls in classes):
        return 0
    return None


def _place_projection(name: str, parent: nn.Module, shape: tuple[int, ...], axis: int, whole_v: bool) -> Blocks:
    rows, columns = shape[axis], shape[1 - axis]
    value_size, value_split = (None, "whole") if whole_v else (1, "by row")
    kind = projection_kind(name, parent)
    if kind == "value":
        return Blocks(f"value: {value_split}", (Run(rows, value_size),), axis)
    if kind == "output" or (kind is None and not is_attention(parent)):
        return Blocks("linear: by row", (Run(rows, 1),), axis)
    if kind and (runs := head_runs(parent, name, rows, columns, value_size)):
        role = f"QK by head, V {value_split}" if kind == "fused" else f"{kind}: by head"
        return Blocks(f"{role}, interleaved" if len(runs) > 2 else role, runs, axis)
    return Blocks(UNPLACED, axis=axis)


def _overridden(name: str, parameter: Tensor, blocks: Blocks, split: str | int) -> Blocks:
    role = f"given: {split} rows" if isinstance(split, int) else f"given: {split}"
    if blocks.was_unplaced:  # As in the first release, the override counts along the first dimension.
        blocks = Blocks(role, decays=blocks.decays)
    if split == "element" or not parameter.shape:
        return replace(blocks, role=role, runs=())
    rows = parameter.shape[blocks.axis]
    size = split if isinstance(split, int) else 1 if split == "row" else None
    if size and rows % size:
        raise ComposerExtError(
            f"`{name}` can't be cut into blocks of {size} rows.",
            f"It has {rows} rows.",
            f"Under adam_mini's `partition`, give a number that divides {rows}, or row, whole or element.",
            id="adam-mini-head-size",
        )
    return replace(blocks, role=role, runs=(Run(rows, size),))
