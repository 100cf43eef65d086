"""TE's fused modules, run on the model's own weights.

Each lies outside the model and has no Parameter of its own: it is lent the weights for the length of a call.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import transformer_engine.pytorch as te
from torch import Tensor, nn

from composer_ext.compat import te as compat
from composer_ext.compat.fusion import in_backward
from composer_ext.core.fp8.backend import Recompute, bias_of
from composer_ext.core.fp8.te_delayed import DelayedScaling
from composer_ext.core.fusion.joined import Adjacent, Joined
from composer_ext.core.fusion.spec import Fusion
from composer_ext.core.options import FP8Options


class _Backend(Protocol):
    options: FP8Options
    delayed: DelayedScaling | None

    def runs_in_fp8(self, layer: nn.Module, x: Tensor) -> bool: ...

    def must_quantize(self, layer: nn.Module) -> bool | None: ...


class TEFusedLayer:
    def __init__(self, fusion: Fusion, layers: Sequence[Any], backend: _Backend | None) -> None:
        """With no backend it runs without FP8, to be compared with the original."""
        self._fusion, self._backend = fusion, backend
        projections = layers[: len(fusion.projections)]
        # The layers that make up each matmul.
        self._matmuls = [projections, layers[-1:]] if fusion.feed_forward else [projections]
        self._module = _build(fusion, self._matmuls)
        self._adjacent = Adjacent([layer.weight for layer in projections])
        self._zeros: Tensor | None = None
        self._delayed = backend.delayed if backend else None
        if self._delayed:
            self._delayed.share_scales(self._module, self._matmuls)
        # Its own recompute would quantize cached weights again, and take the wrong one of the delayed scales.
        stateless = backend is not None and not (backend.delayed or backend.options.cache_weights)
        self.can_recompute_itself = bool(fusion.feed_forward) and stateless and compat.MLP_RECOMPUTES_ITSELF

    def applies_to(self, x: Tensor) -> bool:
        applies = self._backend is None or self._backend.runs_in_fp8(self._matmuls[0][0], x)
        if applies and self._delayed:
            self._delayed.start_shared(self._module)
        return applies

    def retire(self) -> None:
        if self._delayed:
            self._delayed.stop_sharing(self._module)

    def run(self, x: Tensor, norm: Sequence[Any], recompute: Recompute) -> Tensor:
        module, backend = self._module, self._backend
        weight = Joined([layer.weight for layer in self._matmuls[0]], self._adjacent)
        if self._fusion.feed_forward:
            lent = {"fc1_weight": weight.tensor, "fc1_bias": self._bias(0), "checkpoint": recompute == "itself"}
            lent |= {"fc2_weight": self._matmuls[1][0].weight, "fc2_bias": self._bias(1)}
        else:
            lent = {"weight": weight.tensor, "bias": self._bias(0)}
        if norm:
            lent |= {"layer_norm_weight": norm[0], "layer_norm_bias": self._norm_bias(*norm)}
        requantizes = backend is not None and compat.requantizes(self._matmuls[0][0])
        compat.set_requantizes(module, requantizes)
        vars(module).update(lent)
        try:
            output = module(x, is_first_microbatch=backend.must_quantize(module) if backend else None)
        finally:
            vars(module).update(dict.fromkeys(lent))
        if not in_backward():  # What a recompute saves is read at once.
            keeps_fp8_weight = backend is not None and not requantizes
            reads = recompute == "itself" or (recompute == "none" and not keeps_fp8_weight)
            weight.free_until_backward(output, reads)
        return output

    def _bias(self, matmul: int) -> Tensor:
        layers = self._matmuls[matmul]
        if bias_of(layers[0]) is None:
            return layers[0].weight.new_empty(0)
        return Joined([layer.bias for layer in layers]).tensor

    def _norm_bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """TE's LayerNorm always has one."""
        assert self._fusion.norm is not None
        if bias is not None or self._fusion.norm.kind == "RMSNorm":
            return bias
        if self._zeros is None or (self._zeros.dtype, self._zeros.device) != (weight.dtype, weight.device):
            self._zeros = weight.new_zeros(weight.shape)
        return self._zeros


def _build(fusion: Fusion, matmuls: Sequence[Sequence[Any]]) -> Any:
    first = matmuls[0][0]
    keywords: dict[str, Any] = {"bias": bias_of(first) is not None, "device": "meta"}
    if norm := fusion.norm:
        keywords |= {"eps": norm.eps, "normalization": norm.kind, "zero_centered_gamma": norm.zero_centered}
    if fusion.feed_forward:
        keywords["activation"] = fusion.feed_forward.activation
        module = te.LayerNormMLP(first.in_features, matmuls[1][0].in_features, **keywords)
        compat.use_cublas_gelu(module)
    else:
        kind = te.LayerNormLinear if norm else te.Linear
        module = kind(first.in_features, sum(layer.out_features for layer in matmuls[0]), **keywords)
    for name, _ in list(module.named_parameters()):
        delattr(module, name)
    return module
