"""Block-scaled FP8 weights, in the layout that transformers and vLLM read.

A weight is stored as e4m3, and beside it `weight_scale_inv` has one fp32 factor for each block of 128 × 128.
The config's `quantization_config` lists the layers that are stored as they are.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat.hf_export import never_quantized
from composer_ext.core.blocks import find_blocks, is_list
from composer_ext.core.experts import find_mixtures
from composer_ext.errors import ComposerExtError

BLOCK = 128
_FP8 = torch.float8_e4m3fn
_WEIGHT = ".weight"

Files = Mapping[str, Mapping[str, Tensor]]
"""For each of a model's tensors, the meta tensors that its files hold, by key."""


def quantized(key: str, weight: Tensor) -> dict[str, Tensor]:
    blocks = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    largest = torch.maximum(blocks.amax((1, 3), keepdim=True), -blocks.amin((1, 3), keepdim=True))
    limit = torch.finfo(_FP8).max
    scales = (largest / limit).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales).clamp_(-limit, limit).to(_FP8)
    return {key: values.reshape(weight.shape), f"{key}_scale_inv": scales[:, 0, :, 0]}


def choose_weights(model: nn.Module, files: Files) -> set[str]:
    """The names of the parameters to store in FP8."""
    groups = [
        group
        for group in _loaded_together(model)
        if all(_is_whole_blocks(key, tensor) for name in group for key, tensor in files[name].items())
    ]
    # transformers leaves a layer alone if any listed name is a part of its name, so such a layer must be listed too.
    while True:
        chosen = {name for group in groups for name in group}
        listed = [*_other_layers(files, chosen), *never_quantized(model)]
        fewer = [group for group in groups if not any(part in name for name in group for part in listed)]
        if len(fewer) == len(groups):
            break
        groups = fewer
    if not chosen:
        raise ComposerExtError(
            "None of this model's weights can be stored in FP8.",
            f"transformers and vLLM need plain nn.Linear layers with widths in multiples of {BLOCK}, and it has none.",
            "Export it without FP8.",
            id="export-fp8-unsupported",
        )
    return chosen


def quantization_config(model: nn.Module, files: Files, chosen: Collection[str]) -> dict[str, Any]:
    # A tied output layer has no key of its own, and transformers would take it for FP8 as well.
    layers = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    others = sorted(_other_layers(files, chosen) | {name for name in layers if name + _WEIGHT not in chosen})
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": others,
        "ignored_layers": others,  # vLLM's name for the list.
    }


def _loaded_together(model: nn.Module) -> Iterator[list[str]]:
    """The blocks' matrices, without the routers', in groups that are either all in FP8 or not at all.

    vLLM joins the layers that read one input, such as queries, keys and values. Experts run in one kernel.
    """
    blocks = find_blocks(model)
    apart: set[nn.Module] = set()
    for mixture in find_mixtures(model, blocks).values():
        apart.update(mixture.router.modules())
        for name, experts in mixture.experts.items():
            apart.update(experts.modules())
            # Of stacked parameters, transformers has an FP8 form only for a module of this name with no biases.
            parameters = dict(experts.named_parameters(name))
            if is_list(experts) or (name.endswith(".experts") and all(it.dim() == 3 for it in parameters.values())):
                yield [key for key, parameter in parameters.items() if parameter.dim() > 1]
    siblings = defaultdict(list)
    for block_name, block in blocks.items():
        for name, layer in block.named_modules(prefix=block_name):
            if type(layer) is nn.Linear and layer not in apart:
                siblings[name.rpartition(".")[0], layer.in_features].append(name + _WEIGHT)
    yield from siblings.values()


def _is_whole_blocks(key: str, tensor: Tensor) -> bool:
    return key.endswith(_WEIGHT) and tensor.dim() == 2 and not any(width % BLOCK for width in tensor.shape)


def _other_layers(files: Files, chosen: Collection[str]) -> set[str]:
    """By their names in the model, which transformers 4 matches, and in the files, which vLLM does."""
    return {
        key.rpartition(".")[0]
        for name, stored in files.items()
        if name not in chosen and any(tensor.dim() > 1 for tensor in stored.values())
        for key in (name, *stored)
    }
