"""What Transformer Engine's layers allocate and keep, without importing it. Its kernels can't run on fake tensors."""

from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from composer_ext.errors import ComposerExtError
from composer_ext.fp8.backend import Backend
from composer_ext.fp8.padding import call_padded
from composer_ext.options import FP8Options, alignment
from composer_ext.planner.internals import FP8_MATMUL

# The oldest release in which we have seen a layer under FSDP2 quantize its weight again instead of keeping it.
_REQUANTIZES_UNDER_FSDP2 = Version("2.19")
# Bytes of scale for each value, in recipes that have a scale a tile.
_SCALE_BYTES = {"blockwise": 4 / 128, "mxfp8": 1 / 32}


class ModelledTE(Backend):
    traceable = False

    def __init__(self, options: FP8Options, fsdp2: bool) -> None:
        super().__init__(options)
        self.keeps_weights = not (fsdp2 and _te_version() >= _REQUANTIZES_UNDER_FSDP2)

    def convert(self, layer: nn.Linear) -> nn.Module:
        converted = _Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        converted.weight, converted.bias, converted.backend = layer.weight, layer.bias, self
        return converted

    def is_native(self, module: nn.Module) -> bool:
        if type(module).__module__.startswith("transformer_engine"):
            raise ComposerExtError(
                f"The planner can't trace Transformer Engine's {type(module).__name__}.",
                "The model builds TE layers itself, as with `fc_type: te`, and they don't run without memory.",
                "Build it with torch's layers, which fp8_ckpt converts, or remove `budget`.",
            )
        return False

    def checkpoint(self, module: nn.Module, function: Callable[..., Any], *tensors: Tensor, reentrant: bool) -> Any:
        with set_checkpoint_early_stop(False):  # TE's recompute always runs to the end.
            return checkpoint(function, *tensors, use_reentrant=reentrant)

    def quantize(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """One of the two layouts, by rows or by columns, that TE makes of an operand, and its scales."""
        values = tensor.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format, copy=True)
        scales = values.new_empty(int(tensor.numel() * _SCALE_BYTES.get(self.options.recipe, 0)))
        return values, scales


def cached_weight_bytes(layers: dict[str, nn.Module]) -> int:
    """`cache_weights` holds every weight whole, in both layouts."""
    return sum(2 * parameter.numel() for layer in layers.values() for parameter in [*layer.parameters()][:1])


class _Linear(nn.Linear):
    backend: ModelledTE

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        def run(x: Tensor) -> Tensor:
            return _Matmul.apply(x, self.weight, self.bias, self.backend)

        return call_padded(run, input, alignment(self.backend.options.recipe))


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: ModelledTE) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        rows = x.flatten(0, -2)
        by_rows = backend.quantize(rows)
        by_columns = backend.quantize(rows.T) if weight.requires_grad else (None, None)
        weights = _weight_layouts(weight, backend, both=backend.keeps_weights)
        ctx.save_for_backward(weight, *by_columns, *(weights if backend.keeps_weights else ()))
        ctx.backend, ctx.dtype = backend, dtype
        return _product(by_rows[0], weight, dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, by_columns, _, *weights = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        layouts = ctx.backend.quantize(rows), ctx.backend.quantize(rows.T)
        weights = weights or _weight_layouts(weight, ctx.backend, both=True)
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            _product(layouts[0][0], weight.T, ctx.dtype).unflatten(0, gradient.shape[:-1]) if needs_x else None,
            _product(layouts[1][0], by_columns, ctx.dtype) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            None,
        )


def _weight_layouts(weight: Tensor, backend: ModelledTE, both: bool) -> list[Tensor]:
    if backend.options.cache_weights:
        return []
    return [*backend.quantize(weight), *(backend.quantize(weight.T) if both else ())]


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left` times the transpose of `right`, of which only the shape is used."""
    operand = left.as_strided(right.shape[::-1], (1, right.shape[1]))  # A view, so it takes no memory.
    scale = left.new_empty((), dtype=torch.float32)
    return FP8_MATMUL(left, operand, scale, scale, out_dtype=dtype)


def _te_version() -> Version:
    try:
        return Version(version("transformer_engine"))
    except PackageNotFoundError:  # A login node. Assume the release that the `gpu` extra installs.
        return _REQUANTIZES_UNDER_FSDP2
