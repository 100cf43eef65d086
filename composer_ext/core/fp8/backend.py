"""What a backend provides. The base class is `backend: none`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from composer_ext.core.fusion.spec import Fusion
from composer_ext.core.grouped.matmul import GroupedMatmul
from composer_ext.core.options import Options

Role = Literal["input", "weight", "gradient"]
Observe = Callable[[nn.Module, Role, Tensor], None]
# What recomputes a fused layer in backward: nothing, the checkpoint around it, or the layer itself.
Recompute = Literal["none", "region", "itself"]
# For each layer, the delayed recipe's tensors by name.
Scales = dict[str, dict[str, Tensor]]


@dataclass
class Switch:
    """Whether FP8 is on. Layers read it as they run, so a toggle replaces nothing."""

    on: bool = True
    # Set by a layer that has run in FP8 outside the compiler, which allows no such side effect.
    reached: bool = False


class FusedLayer(Protocol):
    """Runs a fusion on the weights that its layers hold at the moment of the call."""

    can_recompute_itself: bool
    """It can save only its input, and in backward recompute all but its last matmul."""

    def applies_to(self, x: Tensor) -> bool:
        """Whether its layers would run in FP8 on this input now."""

    def run(self, x: Tensor, norm: Sequence[Any], recompute: Recompute) -> Tensor:
        """`norm` is the norm's weight and bias, or empty."""

    def retire(self) -> None:
        """From now on its layers run by themselves."""


def bias_of(layer: Any) -> Tensor | None:
    """TE's layers hold an empty tensor in place of None."""
    return layer.bias if layer.bias is not None and layer.bias.numel() else None


class Backend:
    library = ""
    checkpoint_name = "torch.utils.checkpoint"

    def __init__(self, options: Options, precision_config: Mapping[str, Any] | None = None) -> None:
        self.options, self.abilities = options.fp8, options.fp8.abilities
        self.switch = Switch(on=self.abilities.is_fp8)
        # While the monitor measures, this is shown what fused layers cast.
        self.observe: Observe | None = None

    def convert(self, layer: nn.Linear) -> nn.Module:
        """An FP8 layer that holds the very same Parameters."""
        return layer

    def grouped_matmul(self) -> GroupedMatmul:
        """What a layer's experts run through. This one has no FP8."""
        return GroupedMatmul()

    def reason_not_to_fuse(self) -> str:
        """For a backend that `fuses`, what rules that out in this run."""
        return ""

    def fused_layer(self, fusion: Fusion, layers: Sequence[nn.Module], in_fp8: bool) -> FusedLayer:
        """For a backend that `fuses`. `layers` are converted ones or, if not `in_fp8`, nn.Linear."""
        raise NotImplementedError

    def is_native(self, module: nn.Module) -> bool:
        """Whether the model's author built this layer from the backend's library."""
        return False

    def adopt(self, layer: nn.Module, in_fp8: bool) -> None:
        """Prepare a native layer to run under this backend."""

    def autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        """The context of the model's own calls. It opens outside every checkpoint."""
        return nullcontext()

    def checkpoint(self, module: nn.Module, function: Callable[..., Any], *tensors: Tensor, reentrant: bool) -> Any:
        """Run `function`, which runs `module`, now and once more during backward."""
        return torch.utils.checkpoint.checkpoint(function, *tensors, use_reentrant=reentrant)

    def caches_weights(self, layers: Mapping[str, nn.Module]) -> bool:
        """Whether `cache_weights` takes effect, now that the model is sharded or not."""
        return False

    def start_step(self) -> None:
        """The weights may have changed."""

    def finish_microbatch(self) -> None:
        """Backward is over."""

    def scales(self, layers: Mapping[str, nn.Module]) -> Scales:
        """What the recipe carries from step to step."""
        return {}

    def load_scales(self, layers: Mapping[str, nn.Module], scales: Scales) -> None:
        """Restore what `scales` returned."""

    def stored_scale(self, layer: nn.Module, role: Role) -> Tensor | None:
        """The scale that the layer will apply, where that does not follow from the values themselves."""
        return None

    def format_of(self, role: Role) -> torch.dtype:
        hybrid = self.options.recipe == "tensorwise"
        return torch.float8_e5m2 if hybrid and role == "gradient" else torch.float8_e4m3fn
