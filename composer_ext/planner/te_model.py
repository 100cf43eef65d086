"""What Transformer Engine's layers allocate and keep, without importing it. Its kernels can't run on fake tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from composer_ext.compat.tracing import FP8_MATMUL
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.options import Options
from composer_ext.errors import ComposerExtError

# The oldest release in which we have seen a layer under FSDP2 quantize its weight again instead of keeping it.
_REQUANTIZES_UNDER_FSDP2 = Version("2.19")
# Bytes of scale for each value, in recipes that have a scale a tile.
_SCALE_BYTES = {"blockwise": 4 / 128, "mxfp8": 1 / 32}


class ModelledTE(Backend):
    def __init__(self, options: Options, fsdp2: bool) -> None:
        super().__init__(options)
        self.keeps_weights = not (fsdp2 and _te_version() >= _REQUANTIZES_UNDER_FSDP2)

    def caches_weights(self, layers: Mapping[str, nn.Module]) -> bool:
        return self.options.cache_weights and self.keeps_weights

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
                id="untraceable",
            )
        return False

    def checkpoint(self, module: nn.Module, function: Callable[..., Any], *tensors: Tensor, reentrant: bool) -> Any:
        with set_checkpoint_early_stop(False):  # TE's recompute always runs to the end.
            return checkpoint(function, *tensors, use_reentrant=reentrant)

    def quantize(self, tensor: Tensor, layouts: int) -> list[Tensor]:
        """TE makes an FP8 operand by rows for one product, and once more by columns for another."""
        share = _SCALE_BYTES.get(self.options.recipe)
        values = [tensor.to(torch.float8_e4m3fn) for _ in range(layouts)]
        return values + [value.new_empty(int(value.numel() * share)) for value in values if share]


def cached_weight_bytes(layers: dict[str, nn.Module]) -> int:
    """`cache_weights` holds every weight whole, in both layouts."""
    return sum(2 * parameter.numel() for layer in layers.values() for parameter in [*layer.parameters()][:1])


class _Linear(nn.Linear):
    backend: ModelledTE

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if not self.backend.switch.on:
            return super().forward(input)

        def run(x: Tensor) -> Tensor:
            return _Matmul.apply(x, self.weight, self.bias, self.backend)

        return call_padded(run, input, alignment(self.backend.options.recipe))


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: ModelledTE) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        cached, keeps = backend.caches_weights({}), backend.keeps_weights
        by_rows, by_columns = backend.quantize(x, 1), backend.quantize(x, int(weight.requires_grad))
        weights = [] if cached else backend.quantize(weight, 2 if keeps else 1)
        ctx.save_for_backward(*by_columns, *(weights if keeps else ()), weight)
        ctx.backend, ctx.dtype, ctx.input_shape, ctx.quantizes = backend, dtype, x.shape, not (cached or keeps)
        return _product(by_rows[0], (*x.shape[:-1], len(weight)), x.shape[-1], dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *_, weight = _saved = ctx.saved_tensors
        operands = ctx.backend.quantize(gradient, 2) + ctx.backend.quantize(weight, 2 * ctx.quantizes)
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        tokens = gradient.numel() // len(weight)
        return (
            _product(operands[0], ctx.input_shape, len(weight), ctx.dtype) if needs_x else None,
            _product(operands[0], weight.shape, tokens, ctx.dtype) if needs_weight else None,
            gradient.new_empty(len(weight)) if needs_bias else None,
            None,
        )


def _product(like: Tensor, shape: Sequence[int], depth: int, dtype: torch.dtype) -> Tensor:
    """Counts as an FP8 matmul that sums over `depth`. Its operands are views of `like`, so they take no memory."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    left, right = like.as_strided((rows, depth), (depth, 1)), like.as_strided((depth, columns), (1, depth))
    scale = like.new_empty((), dtype=torch.float32)
    return FP8_MATMUL(left, right, scale, scale, out_dtype=dtype).view(shape)


def _te_version() -> Version:
    try:
        return Version(version("transformer_engine"))
    except PackageNotFoundError:  # A login node. Assume the release that the `gpu` extra installs.
        return _REQUANTIZES_UNDER_FSDP2
