"""The backend on NVIDIA Transformer Engine (TE)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe as recipes

from composer_ext.compat import te as compat
from composer_ext.compat.fusion import in_backward
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend, FusedLayer, Role, Scales
from composer_ext.core.fp8.padding import call_padded
from composer_ext.core.fp8.te_delayed import DelayedScaling
from composer_ext.core.fp8.te_fused import TEFusedLayer
from composer_ext.core.fp8.te_grouped import TEGroupedMatmul
from composer_ext.core.fusion.deferred import Deferred
from composer_ext.core.fusion.spec import Fusion
from composer_ext.core.grouped.matmul import GroupedMatmul
from composer_ext.core.options import Options
from composer_ext.core.recompute.guard import witness
from composer_ext.errors import ComposerExtError, did_you_mean

_RECIPE_CLASSES = {
    "tensorwise": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}
_DELAYED_KEYS = ("margin", "fp8_format", "amax_history_len", "amax_compute_algo", "reduce_amax")


class _StillLinear(nn.Linear):
    """Lets code that looks for nn.Linear, as weight initialisers do, find a converted layer."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class TELinear(te.Linear, _StillLinear):
    # With nn.Module's own two methods, the state dict has no `_extra_state` key.
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state
    run: Callable[[Tensor], Tensor]

    def reset_parameters(self, defer_init: bool = False) -> None:
        # TE's own would replace the Parameters, and draw them from another distribution.
        if not defer_init:
            nn.Linear.reset_parameters(self)

    @torch.compiler.disable
    def forward(self, input: Tensor | Deferred) -> Tensor:
        return self.run(input.output() if isinstance(input, Deferred) else input)


class TEBackend(Backend):
    library = f"Transformer Engine {compat.RELEASE}"
    checkpoint_name = "te.checkpoint"

    def __init__(self, options: Options, precision_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        name = self.options.recipe
        self.recipe = _recipe(name, precision_config)
        self.delayed = DelayedScaling() if name == "delayed" else None
        self._step = 0
        self._grouped = GroupedMatmul()
        if compat.GROUPS_WITH_CURRENT_SCALES:
            stateless = "tensorwise" if self.delayed else name
            self._grouped = TEGroupedMatmul(stateless, _recipe(stateless, None), self.runs_in_fp8)

    def convert(self, layer: nn.Linear) -> nn.Module:
        has_bias = layer.bias is not None
        converted: Any = TELinear(  # type: ignore[call-arg]
            layer.in_features, layer.out_features, bias=has_bias, params_dtype=layer.weight.dtype, device="meta"
        )
        converted.weight = layer.weight
        # TE's stand-in for a missing bias is an empty tensor, which would stay on `meta`.
        converted.bias = layer.bias if has_bias else layer.weight.new_empty(0, device=_real_device(layer.weight))

        def run(module: TELinear, x: Tensor) -> Tensor:
            if self.runs_in_fp8(module, x):
                forward = partial(te.Linear.forward, module, is_first_microbatch=self.must_quantize(module))
                return call_padded(forward, x, alignment(self.options.recipe))
            return F.linear(x, module.weight, module.bias if has_bias else None)

        converted.run = MethodType(run, converted)
        return converted

    def grouped_matmul(self) -> GroupedMatmul:
        return self._grouped

    def reason_not_to_fuse(self) -> str:
        if compat.overrides_backward(self.recipe):
            return "NVTE_BACKWARD_OVERRIDE is set, which TE's fused feed-forward does not support"
        return ""

    def fused_layer(self, fusion: Fusion, layers: Sequence[nn.Module], in_fp8: bool) -> FusedLayer:
        return TEFusedLayer(fusion, layers, self if in_fp8 else None)

    def is_native(self, module: nn.Module) -> bool:
        return isinstance(module, te.Linear | te.LayerNormLinear | te.LayerNormMLP)

    def adopt(self, layer: nn.Module, in_fp8: bool) -> None:
        def forward(module: nn.Module, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not (in_fp8 and self.runs_in_fp8(module, inp)):
                with self._autocast(enabled=False):
                    return type(module).forward(module, inp, *args, **kwargs)
            if not args and kwargs.get("is_first_microbatch") is None:
                kwargs["is_first_microbatch"] = self.must_quantize(module)
            run = partial(type(module).forward, module)
            return call_padded(lambda x: run(x, *args, **kwargs), inp, alignment(self.options.recipe))

        # The layer keeps its `_extra_state` key, but empty: the algorithm's state has the scales, with no pickle.
        vars(layer).update(
            forward=MethodType(torch.compiler.disable(forward), layer),
            get_extra_state=partial(torch.zeros, 0, dtype=torch.uint8),
            set_extra_state=_ignore,
        )

    @contextmanager
    def autocast(self, enabled: bool) -> Iterator[None]:
        with self._autocast(enabled):
            if self.delayed:
                self.delayed.postpone_gradient_scales()
            yield

    def checkpoint(self, module: nn.Module, function: Callable[..., Any], *tensors: Tensor, reentrant: bool) -> Any:
        # TE hands a module with no TE layer to torch's checkpoint, but never a plain function like this one.
        if not (self.delayed and self._enabled()):
            return te.checkpoint(function, *tensors, use_reentrant=reentrant)
        layers = [layer for layer in module.modules() if self.is_native(layer)]
        return te.checkpoint(
            self.delayed.with_own_scales(function, layers),
            *tensors,
            use_reentrant=reentrant,
            # TE all-reduces as its outermost autocast closes. This idle one keeps the recompute's from being that.
            context_fn=lambda: (nullcontext(), self._autocast(enabled=False)),
        )

    def caches_weights(self, layers: Mapping[str, nn.Module]) -> bool:
        return self.options.cache_weights and not any(map(compat.requantizes, layers.values()))

    def start_step(self) -> None:
        self._step += 1

    def finish_microbatch(self) -> None:
        if self.delayed and self.switch.on:
            self.delayed.update_gradient_scales()

    def scales(self, layers: Mapping[str, nn.Module]) -> Scales:
        return self.delayed.scales(layers) if self.delayed else {}

    def load_scales(self, layers: Mapping[str, nn.Module], scales: Scales) -> None:
        if self.delayed:
            with torch.no_grad(), self._autocast(enabled=True):
                self.delayed.load_scales(layers, scales)

    def stored_scale(self, layer: nn.Module, role: Role) -> Tensor | None:
        return self.delayed.scale(layer, role) if self.delayed else None

    def format_of(self, role: Role) -> torch.dtype:
        hybrid = self.recipe.fp8_format == recipes.Format.HYBRID
        return torch.float8_e5m2 if hybrid and role == "gradient" else torch.float8_e4m3fn

    def _autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        return compat.autocast(enabled, self.recipe)

    def _enabled(self) -> bool:
        if compat.in_recompute() and not compat.RECOMPUTES_IN_AUTOCAST:
            return self.switch.on
        return compat.fp8_is_on()

    def runs_in_fp8(self, layer: nn.Module, x: Tensor) -> bool:
        enabled = self._enabled()
        in_torchs_recompute = in_backward() and not compat.in_recompute()
        if in_torchs_recompute and self.switch.on and layer.training and not enabled:
            raise ComposerExtError(
                "A TE layer was recomputed without FP8, which would give wrong gradients.",
                "The model checkpoints it through torch's own checkpoint, which does not restore TE's FP8 state.",
                "Turn the model's own checkpointing off, and choose what to recompute with `checkpoint.targets`.",
                id="recomputed-without-fp8",
            )
        enabled = enabled and layer.training and x.numel() > 0
        self.switch.reached |= enabled
        if enabled:
            witness(x)
        return enabled

    def must_quantize(self, layer: nn.Module) -> bool | None:
        """TE's `is_first_microbatch`. Kept for each layer, since a layer may sit out a step's first microbatch."""
        if not self.options.cache_weights:
            return None
        stale = vars(layer).get("weight_quantized_in_step") != self._step
        vars(layer)["weight_quantized_in_step"] = self._step
        return stale


def _recipe(name: str, precision_config: Mapping[str, Any] | None) -> Any:
    if not hasattr(recipes, _RECIPE_CLASSES[name]):
        raise ComposerExtError(
            f"Transformer Engine {compat.RELEASE} has no {name} recipe.",
            f"`{_RECIPE_CLASSES[name]}` came with a later release.",
            "Set `fp8.recipe: delayed`, or upgrade: `composer-ext check` gives the command.",
            id="recipe-unavailable",
        )
    if name != "delayed":
        return getattr(recipes, _RECIPE_CLASSES[name])()
    settings = dict(precision_config or {"amax_history_len": 16})  # Composer's default.
    for key in settings.keys() - _DELAYED_KEYS:
        raise ComposerExtError(
            f"`precision_config.{key}` is unknown.",
            "The delayed recipe has no such setting.",
            did_you_mean(key, _DELAYED_KEYS),
            id="precision-config",
        )
    if isinstance(fp8_format := settings.get("fp8_format"), str):
        if fp8_format.upper() not in ("HYBRID", "E4M3"):
            raise ComposerExtError(
                f"`precision_config.fp8_format` can't be {fp8_format}.",
                "TE trains in two formats.",
                "Use HYBRID or E4M3.",
                id="precision-config",
            )
        settings["fp8_format"] = recipes.Format[fp8_format.upper()]
    return recipes.DelayedScaling(**settings)


def _real_device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _ignore(state: Any) -> None:
    pass
