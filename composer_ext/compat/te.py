"""Transformer Engine's private and version-dependent names. TE has no public way to do any of this."""

import inspect
from collections import deque
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any

import transformer_engine.pytorch as te
from packaging.version import Version
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

RELEASE = Version(version("transformer_engine"))
# The oldest release that we have seen quantize a weight again in backward under FSDP2. Some before it do too.
_KNOWS_FSDP2 = Version("2.19") <= RELEASE or hasattr(te.Linear, "is_fsdp2")
MLP_RECOMPUTES_ITSELF = "checkpoint" in inspect.signature(te.LayerNormMLP.__init__).parameters
# TE 1.x runs a recompute outside its autocast.
RECOMPUTES_IN_AUTOCAST = RELEASE.major > 1
# LayerNormMLP has gradient scales for two matmuls. TE 1.x numbers them in the order of backward.
GRADIENT_SCALES_REVERSED = RELEASE.major == 1
# Before 2.3, GroupedLinear has only the delayed recipe.
GROUPS_WITH_CURRENT_SCALES = Version("2.3") <= RELEASE

_QUEUE_POSITION = "global_fp8_buffer_pos_fwd_recompute"
_SET_ASIDE = "updated_scale_fwd"
_DIRECTIONS = {"forward": "scaling_fwd", "backward": "scaling_bwd"}

in_recompute = te.distributed.in_fp8_activation_recompute_phase
fp8_is_on = FP8GlobalStateManager.is_fp8_enabled


def autocast(enabled: bool, recipe: Any) -> AbstractContextManager[Any]:
    if hasattr(te, "autocast"):
        return te.autocast(enabled=enabled, recipe=recipe)
    return te.fp8_autocast(enabled=enabled, fp8_recipe=recipe)  # Before TE 2.9.


def overrides_backward(recipe: Any) -> bool:
    """Whether backward runs without FP8. Only recent releases' recipes can ask for that."""
    return (Version("2.19") <= RELEASE or hasattr(recipe, "backward_override")) and bool(recipe.backward_override)


def in_checkpoint() -> bool:
    """In the forward of te.checkpoint or in its recompute."""
    return te.distributed.is_fp8_activation_recompute_enabled() or in_recompute()


def checkpoints_opened() -> int:
    """Grows by one with each forward of te.checkpoint."""
    return len(te.distributed.activation_recompute_forward._is_first_fp8_module)


def requantizes(layer: Any) -> bool:
    """Whether the layer keeps no FP8 weight, since under FSDP2 that would stay whole on every rank."""
    return _KNOWS_FSDP2 and layer.is_fsdp2


def set_requantizes(layer: Any, value: bool) -> None:
    """For a layer outside the model, in which TE can't find FSDP2."""
    if _KNOWS_FSDP2:
        vars(layer)["_is_fsdp2"] = value
        assert layer.is_fsdp2 == value


def reads_sizes_on_device(grouped: Any) -> bool:
    """Whether a GroupedLinear uses cuBLAS's grouped kernel, as NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM asks."""
    return (Version("2.19") <= RELEASE or hasattr(grouped, "use_grouped_tensor")) and grouped.use_grouped_tensor


def use_cublas_gelu(layer: Any) -> None:
    """Without FP8, LayerNormMLP would compile a GELU of its own."""
    assert "bias_gelu_nvfusion" in vars(layer)
    vars(layer)["bias_gelu_nvfusion"] = False


def claim_gradient_scale_update() -> None:
    """Use up the flag by which the next layer would update the gradients' scales in its backward."""
    FP8GlobalStateManager.is_first_fp8_module()


def update_gradient_scales() -> None:
    FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)


def start_scales(layer: Any, matmuls: int) -> None:
    """Give the layer its scales and enter them in the all-reduce, as its first forward would. Needs TE's autocast."""
    layer.init_fp8_metadata(num_gemms=matmuls)
    FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)


def scale_states(layer: Any) -> dict[str, Any]:
    """For `forward` and `backward`, the object with `scale` and `amax_history`. Empty before the first forward."""
    if not layer.fp8_meta_tensors_initialized:
        return {}
    return {direction: layer.fp8_meta[key] for direction, key in _DIRECTIONS.items()}


def refresh_inverse(state: Any) -> None:
    if RELEASE.major == 1:
        state.scale_inv.copy_(1 / state.scale)


def recompute_queue(layer: Any) -> deque[Any]:
    """The scales of the layer's checkpointed forwards, oldest first."""
    if _QUEUE_POSITION not in layer.fp8_meta:
        return deque()
    state = getattr(FP8GlobalStateManager, "quantization_state", FP8GlobalStateManager)
    return state.fp8_tensors_recompute_buffer[layer.fp8_meta[_QUEUE_POSITION]]


def forget_scales_set_aside(layer: Any) -> None:
    layer.fp8_meta.pop(_SET_ASIDE, None)


def restore_scales_set_aside(layer: Any) -> None:
    """Undo the start of a recompute that has failed, if it reached this layer."""
    if _SET_ASIDE in layer.fp8_meta:
        FP8GlobalStateManager.restore_fp8_meta_tensors(layer.fp8_meta)
