"""The state of TE's delayed recipe, kept exact under checkpointing and across a resume.

Each layer scales by what it saw in earlier microbatches. For a recompute, TE queues the layer's old scales and
expects one recompute for each forward, in order; a dropped or second forward shifts the queue for good. Here each
checkpointed call takes its own entries out of the queue and puts them back for its own recompute.

TE has no public way to do this. Every internal name that it takes is in this file.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.core.fp8.backend import Role, Scales
from composer_ext.errors import ComposerExtError, warn

_QUEUE_POSITION = "global_fp8_buffer_pos_fwd_recompute"
_SET_ASIDE = "updated_scale_fwd"
_DIRECTIONS = {"forward": "scaling_fwd", "backward": "scaling_bwd"}
_SLOTS = {"input": ("scaling_fwd", 0), "weight": ("scaling_fwd", 1), "gradient": ("scaling_bwd", 0)}


class DelayedScaling:
    def __init__(self, manager: Any, distributed: ModuleType) -> None:
        self._manager, self._distributed = manager, distributed

    def postpone_gradient_scales(self) -> None:
        """Use up the flag by which a layer would update them during backward.

        Every recompute raises that flag anew, so a layer used twice would see its scale change in between.
        """
        self._manager.is_first_fp8_module()

    def update_gradient_scales(self) -> None:
        self._manager.reduce_and_update_fp8_tensors(forward=False)

    def with_own_scales(self, function: Callable[..., Any], layers: Sequence[nn.Module]) -> Callable[..., Any]:
        """`function`, for one forward and its recompute, whatever other forwards come between."""
        te = self._distributed
        if te.is_fp8_activation_recompute_enabled() or te.in_fp8_activation_recompute_phase():
            raise _nested()
        entries: list[list[Any]] = []

        def forward(*tensors: Tensor) -> Any:
            opened = te.activation_recompute_forward._is_first_fp8_module
            count = len(opened)
            try:
                outputs = function(*tensors)
            finally:
                entries.extend(self._drain(layer) for layer in layers)
            if len(opened) != count:
                raise _nested()
            return outputs

        def recompute(*tensors: Tensor) -> Any:
            self.postpone_gradient_scales()
            for layer, own in zip(layers, entries, strict=True):
                self._queue(layer).extend(own)
                _meta(layer).pop(_SET_ASIDE, None)
            try:
                return function(*tensors)
            except BaseException:
                # Running out of memory inside a layer would leave it on its old scales.
                for layer in layers:
                    self._drain(layer)
                    if _SET_ASIDE in _meta(layer):
                        self._manager.restore_fp8_meta_tensors(_meta(layer))
                raise

        return lambda *tensors: (recompute if te.in_fp8_activation_recompute_phase() else forward)(*tensors)

    def scales(self, layers: Mapping[str, nn.Module]) -> Scales:
        return {
            name: {
                f"{direction}_{field}": getattr(_meta(layer)[key], field).detach().to("cpu", copy=True)
                for direction, key in _DIRECTIONS.items()
                for field in ("scale", "amax_history")
            }
            for name, layer in layers.items()
            if "scaling_fwd" in _meta(layer)
        }

    def load_scales(self, layers: Mapping[str, nn.Module], scales: Scales) -> None:
        """Call this inside TE's autocast, from which a layer takes its recipe."""
        for name in layers.keys() & scales.keys():
            layer: Any = layers[name]
            saved = scales[name]
            layer.init_fp8_metadata(num_gemms=len(saved["forward_scale"]) // 3)
            for direction, key in _DIRECTIONS.items():
                state, history = _meta(layer)[key], saved[f"{direction}_amax_history"]
                state.scale.copy_(saved[f"{direction}_scale"])
                if hasattr(state, "scale_inv"):  # TE 1.x
                    state.scale_inv.copy_(1 / state.scale)
                if len(history) != len(state.amax_history):
                    warn(
                        "`amax_history_len` has changed since the checkpoint: the latest values are kept.",
                        id="amax-history-changed",
                    )
                # Row 0 collects the current microbatch; the newest of the others is the last.
                past = min(len(history), len(state.amax_history)) - 1
                state.amax_history[0].copy_(history[0])
                state.amax_history[len(state.amax_history) - past :].copy_(history[len(history) - past :])

    def scale(self, layer: nn.Module, role: Role) -> Tensor:
        key, slot = _SLOTS[role]
        return _meta(layer)[key].scale[slot] if key in _meta(layer) else torch.ones(())

    def _queue(self, layer: nn.Module) -> deque[Any]:
        if _QUEUE_POSITION not in _meta(layer):
            return deque()
        state = getattr(self._manager, "quantization_state", self._manager)
        return state.fp8_tensors_recompute_buffer[_meta(layer)[_QUEUE_POSITION]]

    def _drain(self, layer: nn.Module) -> list[Any]:
        queue = self._queue(layer)
        return [queue.popleft() for _ in range(len(queue))]


def _meta(layer: Any) -> dict[str, Any]:
    return layer.fp8_meta


def _nested() -> ComposerExtError:
    return ComposerExtError(
        "Checkpoints are nested, which the delayed recipe can't recompute exactly.",
        "The model calls te.checkpoint itself, inside or around a module that fp8_ckpt checkpoints.",
        "Turn the model's own checkpointing off, or set `fp8.recipe: tensorwise`.",
        id="nested-checkpoints",
    )
