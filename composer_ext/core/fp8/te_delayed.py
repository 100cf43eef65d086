"""The state of TE's delayed recipe, kept exact under checkpointing and across a resume.

Each layer scales by what it saw in earlier microbatches. For a recompute, TE queues the layer's old scales and
expects one recompute for each forward, in order; a dropped or second forward shifts the queue for good. Here each
checkpointed call takes its own entries out of the queue and puts them back for its own recompute.

A fused module has the scales of the layers that it runs. They are stored under those layers' names, so that a
checkpoint resumes fused or not.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat import te as compat
from composer_ext.core.fp8.backend import Role, Scales
from composer_ext.errors import ComposerExtError, warn

# How many scales each matmul has.
_SLOTS = {"forward": 3, "backward": 2}
_ROLES = {"input": ("forward", 0), "weight": ("forward", 1), "gradient": ("backward", 0)}
_FIELDS = ("scale", "amax_history")


@dataclass
class _Sharing:
    matmuls: Sequence[Sequence[nn.Module]]
    """For each matmul of a fused module, the layers whose weights it joins."""
    started: bool = False


class DelayedScaling:
    def __init__(self) -> None:
        self._sharings: dict[nn.Module, _Sharing] = {}
        # For each layer that has run fused or still does: the fused module, and which of its matmuls.
        self._fused_in: dict[nn.Module, tuple[nn.Module, int]] = {}
        self._unfused: set[nn.Module] = set()

    def postpone_gradient_scales(self) -> None:
        """Keep layers from updating them during backward.

        Every recompute would have them do so anew, so a layer used twice would see its scale change in between.
        """
        compat.claim_gradient_scale_update()

    def update_gradient_scales(self) -> None:
        compat.update_gradient_scales()

    def share_scales(self, fused: nn.Module, matmuls: Sequence[Sequence[nn.Module]]) -> None:
        self._sharings[fused] = _Sharing(matmuls)
        self._fused_in |= {layer: (fused, index) for index, layers in enumerate(matmuls) for layer in layers}

    def start_shared(self, fused: nn.Module) -> None:
        """The layers' own scales join the all-reduce too, so that its size stays equal if only one rank unfuses."""
        sharing = self._sharings[fused]
        if not sharing.started:
            sharing.started = True
            compat.start_scales(fused, len(sharing.matmuls))
            for layers in sharing.matmuls:
                for layer in layers:
                    compat.start_scales(layer, 1)

    @torch.no_grad()
    def stop_sharing(self, fused: nn.Module) -> None:
        sharing = self._sharings[fused]
        for layers in sharing.matmuls:
            for layer in layers:
                if sharing.started:
                    _write(layer, None, self._read(layer))
                self._unfused.add(layer)

    def with_own_scales(self, function: Callable[..., Any], layers: Sequence[nn.Module]) -> Callable[..., Any]:
        """`function`, for one forward and its recompute, whatever other forwards come between."""
        if compat.in_checkpoint():
            raise _nested()
        layers = [*layers, *dict.fromkeys(self._fused_in[layer][0] for layer in layers if layer in self._fused_in)]
        entries: list[list[Any]] = []

        def forward(*tensors: Tensor) -> Any:
            count = compat.checkpoints_opened()
            try:
                outputs = function(*tensors)
            finally:
                entries.extend(map(_drain, layers))
            if compat.checkpoints_opened() != count:
                raise _nested()
            return outputs

        def recompute(*tensors: Tensor) -> Any:
            self.postpone_gradient_scales()
            for layer, own in zip(layers, entries, strict=True):
                compat.recompute_queue(layer).extend(own)
                compat.forget_scales_set_aside(layer)
            try:
                return function(*tensors)
            except BaseException:
                # Running out of memory inside a layer would leave it on its old scales.
                for layer in layers:
                    _drain(layer)
                    compat.restore_scales_set_aside(layer)
                raise

        return lambda *tensors: (recompute if compat.in_recompute() else forward)(*tensors)

    def scales(self, layers: Mapping[str, nn.Module]) -> Scales:
        return {
            name: {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
            for name, layer in layers.items()
            if (tensors := self._read(layer))
        }

    def load_scales(self, layers: Mapping[str, Any], scales: Scales) -> None:
        """Call this inside TE's autocast, from which a layer takes its recipe."""
        saved = {layer: scales[name] for name, layer in layers.items() if name in scales}
        for layer, tensors in saved.items():
            layer.init_fp8_metadata(num_gemms=len(tensors["forward_scale"]) // _SLOTS["forward"])
            _write(layer, None, tensors)
        for fused, sharing in self._sharings.items():
            for index, joined in enumerate(sharing.matmuls):
                if parts := [saved[layer] for layer in joined if layer in saved]:
                    fused.init_fp8_metadata(num_gemms=len(sharing.matmuls))  # type: ignore[operator]
                    _write(fused, (index, len(sharing.matmuls)), _covering(parts))

    def scale(self, layer: nn.Module, role: Role) -> Tensor:
        direction, slot = _ROLES[role]
        tensors = self._read(layer)
        return tensors[f"{direction}_scale"][slot] if tensors else torch.ones(())

    def _read(self, layer: nn.Module) -> dict[str, Tensor]:
        if layer not in self._fused_in or layer in self._unfused:
            return _views(layer, None)
        fused, index = self._fused_in[layer]
        return _views(fused, (index, len(self._sharings[fused].matmuls)))


def _views(module: nn.Module, matmul: tuple[int, int] | None) -> dict[str, Tensor]:
    """The module's own tensors: all of them, or the columns of one matmul, given with the count of its matmuls."""
    views: dict[str, Tensor] = {}
    for direction, state in compat.scale_states(module).items():
        columns = slice(None)
        if matmul:
            index, count = matmul
            if direction == "backward" and compat.GRADIENT_SCALES_REVERSED:
                index = count - 1 - index
            columns = slice(index * _SLOTS[direction], (index + 1) * _SLOTS[direction])
        views |= {f"{direction}_{field}": getattr(state, field)[..., columns] for field in _FIELDS}
    return views


def _write(module: nn.Module, matmul: tuple[int, int] | None, saved: Mapping[str, Tensor]) -> None:
    views = _views(module, matmul)
    for direction, state in compat.scale_states(module).items():
        views[f"{direction}_scale"].copy_(saved[f"{direction}_scale"])
        compat.refresh_inverse(state)
        history, old = views[f"{direction}_amax_history"], saved[f"{direction}_amax_history"]
        if len(old) != len(history):
            warn(
                "`amax_history_len` has changed since the checkpoint: the latest values are kept.",
                id="amax-history-changed",
            )
        # Row 0 collects the current microbatch; the newest of the others is the last.
        past = min(len(old), len(history)) - 1
        history[0].copy_(old[0])
        history[len(history) - past :].copy_(old[len(old) - past :])


def _covering(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The scales that layers would have had as one: the largest values seen, and so the smallest scale."""
    stacked = {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
    return {key: values.amin(0) if key.endswith("_scale") else values.amax(0) for key, values in stacked.items()}


def _drain(layer: nn.Module) -> list[Any]:
    queue = compat.recompute_queue(layer)
    return [queue.popleft() for _ in range(len(queue))]


def _nested() -> ComposerExtError:
    return ComposerExtError(
        "Checkpoints are nested, which the delayed recipe can't recompute exactly.",
        "The model calls te.checkpoint itself, inside or around a module that fp8_ckpt checkpoints.",
        "Turn the model's own checkpointing off, or set `fp8.recipe: tensorwise`.",
        id="nested-checkpoints",
    )
