"""A backend that stands in for Transformer Engine in a trace, whose own kernels can't run on fake tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend, FusedLayer, Recompute
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.fusion.spec import Fusion
from composer_ext.core.grouped.groups import Groups
from composer_ext.core.grouped.matmul import GroupedMatmul, stacked
from composer_ext.core.options import Options
from composer_ext.errors import ComposerExtError
from composer_ext.planner.te_kernels import Matmul, WeightUse, activate, normalize, recomputing

# The oldest release that we have seen quantize a weight again under FSDP2, and recompute a feed-forward by itself.
_KNOWN_RELEASE = Version("2.19")
# Earlier releases run experts without FP8. compat/te.py says so too, but can't be imported without TE.
_FIRST_THAT_GROUPS = Version("2.3")


class ModelledTE(Backend):
    def __init__(self, options: Options, fsdp2: bool) -> None:
        super().__init__(options)
        self.keeps_weights = not (fsdp2 and _te_version() >= _KNOWN_RELEASE)

    def caches_weights(self, layers: Mapping[str, nn.Module]) -> bool:
        return self.options.cache_weights and self.keeps_weights

    def weight_use(self) -> WeightUse:
        return "cached" if self.caches_weights({}) else "kept" if self.keeps_weights else "requantized"

    def convert(self, layer: nn.Linear) -> nn.Module:
        converted = _Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        converted.weight, converted.bias, converted.backend = layer.weight, layer.bias, self
        return converted

    def grouped_matmul(self) -> GroupedMatmul:
        return _Grouped(self) if _te_version() >= _FIRST_THAT_GROUPS else GroupedMatmul()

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

    def fused_layer(self, fusion: Fusion, layers: Sequence[nn.Module], in_fp8: bool) -> FusedLayer:
        stateless = self.options.recipe != "delayed" and not self.options.cache_weights
        return _Fused(self, fusion, layers, bool(fusion.feed_forward) and stateless and _te_version() >= _KNOWN_RELEASE)


def cached_weight_bytes(layers: dict[str, nn.Module]) -> int:
    """`cache_weights` holds every weight whole, in both layouts."""
    return sum(2 * parameter.numel() for layer in layers.values() for parameter in [*layer.parameters()][:1])


class _Linear(nn.Linear):
    backend: ModelledTE

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if not self.backend.switch.on:
            return super().forward(input)
        matmul = Matmul(self.backend.weight_use(), self.backend.options.recipe)
        return call_padded(lambda x: matmul.run(x, [self.weight], [self.bias]), input, alignment(matmul.recipe))


class _Grouped(GroupedMatmul):
    traceable = False

    def __init__(self, backend: ModelledTE) -> None:
        self.recipe = "tensorwise" if backend.options.recipe == "delayed" else backend.options.recipe
        self.tile, self._backend = alignment(self.recipe), backend
        self._is_older = _te_version() < _KNOWN_RELEASE

    @torch.compiler.disable
    def __call__(self, module: nn.Module, rows: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
        if not self._backend.switch.on:
            return super().__call__(module, rows, weights, groups)
        whole = stacked(weights, groups).contiguous()
        return Matmul("kept", self.recipe).run_grouped(rows, whole, keeps_originals=self._is_older)


@dataclass
class _Fused:
    backend: ModelledTE
    fusion: Fusion
    layers: Sequence[Any]
    can_recompute_itself: bool

    def applies_to(self, x: Tensor) -> bool:
        return self.backend.switch.on

    def retire(self) -> None:
        pass

    def run(self, x: Tensor, norm: Sequence[Any], recompute: Recompute) -> Tensor:
        tensors = (*norm, *(layer.weight for layer in self.layers), *(layer.bias for layer in self.layers))
        if recompute == "itself":
            return recomputing(self._compute, x, *tensors)
        return self._compute(False, x, *tensors)

    def _compute(self, recomputes: bool, x: Tensor, *tensors: Any) -> Tensor:
        count, joined = len(self.layers), len(self.fusion.projections)
        norm, weights, biases = tensors[: -2 * count], tensors[-2 * count : -count], tensors[-count:]
        matmul = Matmul("kept" if recomputes else self.backend.weight_use(), self.backend.options.recipe)
        if norm:
            x = normalize(x, *norm)
        if self.fusion.feed_forward is None:
            return matmul.run(x, weights, biases)
        # LayerNormMLP holds on to both layouts of each input that it makes in both.
        first = replace(matmul, kept_layouts=2)
        last = replace(matmul, kept_layouts=2 if matmul.is_block_scaled else 1, skips_product=recomputes)
        activated = activate(first.run(x, weights[:joined], biases[:joined]), weights[-1].shape[1])
        return last.run(activated, weights[joined:], biases[joined:])


def _te_version() -> Version:
    try:
        return Version(version("transformer_engine"))
    except PackageNotFoundError:  # A login node. Assume the release that the `gpu` extra installs.
        return _KNOWN_RELEASE
