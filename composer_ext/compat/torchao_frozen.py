"""The half of torchao's float8 backward that a frozen layer needs. torchao has it only joined to the other half."""

from typing import Any

import torch
from torch import Tensor

# The module that defines the roles has been renamed since torchao 0.11. This one imports them in every release.
from torchao.float8.float8_linear import (
    GemmInputRole,
    get_maybe_axiswise_dim,
    hp_tensor_to_float8_dynamic,
    tensor_already_casted_to_fp8,
)


def float8_input_gradient(layer: Any, gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight`, with the casts that a Float8Linear's own backward makes."""
    config = layer.config

    def cast(tensor: Tensor, settings: Any, role: GemmInputRole) -> Tensor:
        if tensor_already_casted_to_fp8(tensor):
            return tensor
        return hp_tensor_to_float8_dynamic(
            tensor,
            settings.target_dtype,
            layer.linear_mm_config,
            gemm_input_role=role,
            scaling_granularity=settings.scaling_granularity,
            axiswise_dim=get_maybe_axiswise_dim(-1, settings.scaling_granularity),
            round_scales_to_power_of_2=config.round_scales_to_power_of_2,
        )

    left = cast(gradient, config.cast_config_grad_output, GemmInputRole.GRAD_OUTPUT)
    return torch.mm(left, cast(weight.t(), config.cast_config_weight_for_grad_input, GemmInputRole.WEIGHT).t())
