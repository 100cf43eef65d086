"""The parts of torchao's float8 training that it does not call public, or that differ between its releases."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

# FSDP's scales are precomputed only for instances of this layer whose weight has this wrapper.
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

__all__ = ["Float8Linear", "cast_before_gather", "float8_config", "prepare_compiler", "unwrapped", "widened"]


def prepare_compiler() -> None:
    """Only this entry point of torchao 0.18 steers inductor round a Triton bug that puts NaN into FP8 tensors."""
    convert_to_float8_training(nn.Module())


def float8_config(recipe: str, emulate: bool, compiled: bool) -> Float8LinearConfig:
    settings = {"emulate": emulate}
    # Otherwise torch 2.7's partitioner saves an unsharded FP8 copy of every weight for backward.
    recompute = "force_recompute_fp8_weight_in_bwd"
    if compiled and torch.__version__ < "2.8" and recompute in {field.name for field in fields(Float8LinearConfig)}:
        settings[recompute] = True
    return replace(Float8LinearConfig.from_recipe_name(recipe), **settings)


def cast_before_gather(layer: Float8Linear) -> Tensor:
    """The layer's weight, in a wrapper that has FSDP gather it in FP8."""
    dtype = layer.config.cast_config_weight.target_dtype
    return WeightWithDynamicFloat8CastTensor(layer.weight.detach(), layer.linear_mm_config, dtype)


def unwrapped(weight: WeightWithDynamicFloat8CastTensor) -> Tensor:
    """The plain tensor inside that wrapper."""
    return weight._tensor


def widened(gathered: Any) -> Tensor:
    """A weight that FSDP has gathered in FP8, in its own dtype again."""
    return gathered.to_original_precision()
