"""torchao's float8 training, on real kernels or emulated. The only file that imports torchao."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchao
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchao.float8 import Float8LinearConfig, precompute_float8_dynamic_scale_for_fsdp
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend, Switch
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.options import Options
from composer_ext.errors import ComposerExtError


class TorchaoLinear(Float8Linear):
    switch: Switch
    tile: int
    gathered_in_fp8 = False

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.switch.on and input.numel():
            if not torch.compiler.is_compiling():
                self.switch.reached = True
            return call_padded(partial(Float8Linear.forward, self), input, self.tile)
        weight: Any = self.weight
        return F.linear(input, weight.to_original_precision() if self.gathered_in_fp8 else weight, self.bias)


class TorchaoBackend(Backend):
    library = f"torchao {torchao.__version__}"

    def __init__(self, options: Options, precision_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        settings: dict[str, Any] = {"emulate": self.abilities.is_emulation}
        compiled = options.compile_keywords is not None
        # Otherwise torch 2.7's partitioner saves an unsharded FP8 copy of every weight for backward.
        recompute = "force_recompute_fp8_weight_in_bwd"
        if compiled and torch.__version__ < "2.8" and recompute in {field.name for field in fields(Float8LinearConfig)}:
            settings[recompute] = True
        self.config = replace(Float8LinearConfig.from_recipe_name(self.options.recipe), **settings)

    def convert(self, layer: nn.Linear) -> nn.Module:
        converted = TorchaoLinear.from_float(layer, self.config)
        converted.switch, converted.tile = self.switch, alignment(self.options.recipe)
        return converted


def gather_in_fp8(model: nn.Module, shards: int) -> Callable[[], None]:
    """Have FSDP cast the FP8 layers' weights before it gathers them. This replaces their Parameters; shard next.

    Call the result whenever the weights have changed. It finds all their scales in one all-reduce.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, TorchaoLinear)}
    for name, layer in layers.items():
        if layer.out_features % shards:
            raise ComposerExtError(
                f"`{name}` can't be gathered in FP8.",
                f"torchao needs equal shards, and its {layer.out_features} rows do not divide among {shards} ranks.",
                "Set `fp8.all_gather: false`, or list the layer under `fp8.exclude`.",
                id="all-gather-uneven",
            )
        dtype = layer.config.cast_config_weight.target_dtype
        weight = WeightWithDynamicFloat8CastTensor(layer.weight.detach(), layer.linear_mm_config, dtype)
        layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
        layer.gathered_in_fp8 = True
        layer.register_state_dict_post_hook(_save_plain_weight)
    return partial(precompute_float8_dynamic_scale_for_fsdp, model)


def _save_plain_weight(layer: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    shard = state_dict[f"{prefix}weight"]
    # Private, but torchao has no other way to the tensor inside its wrapper.
    plain = shard.to_local()._tensor
    state_dict[f"{prefix}weight"] = DTensor.from_local(
        plain, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride()
    )
