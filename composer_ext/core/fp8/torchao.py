"""torchao's float8 and MXFP8 training, on real kernels or emulated."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchao
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

from composer_ext.compat.torchao_float8 import (
    Float8Linear,
    cast_before_gather,
    float8_config,
    prepare_compiler,
    unwrapped,
    widened,
)
from composer_ext.compat.torchao_frozen import float8_input_gradient
from composer_ext.core.autocast import compute_dtype
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend, Switch
from composer_ext.core.fp8.frozen import frozen_forward
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.fp8.torchao_grouped import TorchaoGroupedMatmul, emulated_rowwise_product, rowwise_product
from composer_ext.core.grouped.matmul import GroupedMatmul
from composer_ext.core.options import Options
from composer_ext.core.recompute.guard import witness
from composer_ext.errors import ComposerExtError


class SwitchedLinear(nn.Linear):
    """Runs in FP8 while it trains and the switch is on."""

    switch: Switch
    tile: int
    gathered_in_fp8 = False

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.switch.on and input.numel():
            if not torch.compiler.is_compiling():
                self.switch.reached = True
                witness(input)
                if not self.weight.requires_grad:
                    return call_padded(partial(frozen_forward, self), input, self.tile)
            return call_padded(self.forward_in_fp8, input, self.tile)
        return F.linear(input, widened(self.weight) if self.gathered_in_fp8 else self.weight, self.bias)

    def forward_in_fp8(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """`gradient @ weight` in FP8, which is all the backward that a frozen weight needs."""
        raise NotImplementedError


class TorchaoLinear(SwitchedLinear, Float8Linear):
    def forward_in_fp8(self, input: Tensor) -> Tensor:
        input = input.to(compute_dtype(input))
        # Autocast would try to convert an FP8 operand made from an fp32 weight, which fails for rowwise scales.
        with torch.autocast(input.device.type, enabled=False):
            return Float8Linear.forward(self, input)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return float8_input_gradient(self, gradient, weight)


class MXLinear(SwitchedLinear):
    def __init__(self, layer: nn.Linear, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias, self.matmul = layer.weight, layer.bias, matmul

    def forward_in_fp8(self, input: Tensor) -> Tensor:
        input = input.to(compute_dtype(input))
        output = self.matmul(input, self.weight).to(input.dtype)
        return output if self.bias is None else output + self.bias.to(input.dtype)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return self.matmul(gradient, weight.T)


class TorchaoBackend(Backend):
    library = f"torchao {torchao.__version__}"

    def __init__(self, options: Options, precision_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        prepare_compiler()
        emulate = self.abilities.is_emulation
        self._from_linear: Callable[[nn.Linear], SwitchedLinear]
        if self.options.recipe == "mxfp8":
            # Only this recipe imports torchao's prototypes.
            from composer_ext.core.fp8.torchao_grouped_mx import KERNEL_TILE, emulated_mx_product, mx_product
            from composer_ext.core.fp8.torchao_mx import emulated_matmul, kernel_matmul

            self._from_linear = partial(MXLinear, matmul=emulated_matmul if emulate else kernel_matmul())
            tile, kernel = (alignment("mxfp8"), None) if emulate else (KERNEL_TILE, mx_product)
            self._grouped = TorchaoGroupedMatmul(self.switch, "mxfp8", tile, emulated_mx_product, kernel)
        else:
            config = float8_config(self.options.recipe, emulate, compiled=options.compile_keywords is not None)
            self._from_linear = partial(TorchaoLinear.from_float, config=config)
            tile, kernel = alignment("rowwise"), None if emulate else rowwise_product
            self._grouped = TorchaoGroupedMatmul(self.switch, "rowwise", tile, emulated_rowwise_product, kernel)

    def convert(self, layer: nn.Linear) -> nn.Module:
        converted = self._from_linear(layer)
        converted.switch, converted.tile = self.switch, alignment(self.options.recipe)
        return converted

    def grouped_matmul(self) -> GroupedMatmul:
        return self._grouped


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
        layer.weight = nn.Parameter(cast_before_gather(layer), layer.weight.requires_grad)
        layer.gathered_in_fp8 = True
        layer.register_state_dict_post_hook(_save_plain_weight)
    return partial(precompute_float8_dynamic_scale_for_fsdp, model)


def _save_plain_weight(layer: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    shard = state_dict[f"{prefix}weight"]
    plain = unwrapped(shard.to_local())
    state_dict[f"{prefix}weight"] = DTensor.from_local(
        plain, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride()
    )
