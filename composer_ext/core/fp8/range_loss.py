"""Count the values that fall outside FP8's range, for each layer's input, weight and output gradient."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_ext.core.fp8.abilities import BLOCK_SIZES
from composer_ext.core.fp8.backend import Backend, Role

ROLES: tuple[Role, ...] = get_args(Role)


@torch.no_grad()
def count_lost(
    values: Tensor, recipe: str, dtype: torch.dtype, stored_scale: Tensor | None, is_weight: bool = False
) -> Tensor:
    """How many values are flushed to zero, how many are clipped, and how many there are."""
    limits = torch.finfo(dtype)
    sizes = values.detach().reshape(-1, values.shape[-1]).abs().float()
    if recipe == "blockwise" and is_weight:  # A weight has one scale for each square tile.
        sizes = sizes.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).reshape(-1, 128 * 128)
    elif group := BLOCK_SIZES.get(recipe):
        sizes = F.pad(sizes, (0, -sizes.shape[1] % group)).reshape(-1, group)
    if stored_scale is not None:
        scale = stored_scale.to(sizes.device)
    elif recipe == "tensorwise":
        scale = limits.max / sizes.max()
    else:
        # The largest power of two that clips nothing. MXFP8's scale is its exponent alone, which ends at 127.
        scale = (limits.max / sizes.amax(dim=1, keepdim=True)).log2().floor().clamp(max=127).exp2()
    # Rounding gives zero up to half the smallest subnormal, and the largest value up to half a step above it.
    flushed = (sizes > 0) & (sizes <= limits.smallest_normal * limits.eps / 2 / scale)
    clipped = sizes > limits.max * (1 + limits.eps / 4) / scale
    return torch.stack([flushed.sum(), clipped.sum(), sizes.new_full((), values.numel(), dtype=torch.int64)])


class RangeObserver:
    """Counts on the device, until `stop`: through hooks, and for `fused` layers through the backend."""

    def __init__(
        self, layers: Mapping[str, nn.Module], backend: Backend, device: torch.device, fused: Collection[nn.Module] = ()
    ) -> None:
        self._backend = backend
        indices = {layer: index for index, layer in enumerate(layers.values())}
        backend.observe = lambda layer, role, values: self._count(indices[layer], layer, role, values)
        # By layer, role, and what `count_lost` returns.
        self.counts = torch.zeros(len(layers), len(ROLES), 3, dtype=torch.int64, device=device)
        self._seen: set[tuple[int, Role]] = set()
        self._handles: list[RemovableHandle] = [
            layer.register_forward_hook(partial(self._observe, index), with_kwargs=True)
            for layer, index in indices.items()
            if layer not in fused
        ]

    def stop(self) -> None:
        self._backend.observe = None
        for handle in self._handles:
            handle.remove()

    def _observe(self, index: int, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not layer.training:
            return
        # A fused TE layer casts what its norm gives, which no hook sees.
        if not hasattr(layer, "layer_norm_weight"):
            self._count(index, layer, "input", (*args, *kwargs.values())[0])
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and type(weight) in (nn.Parameter, Tensor):
            self._count(index, layer, "weight", weight)
        output = output[0] if isinstance(output, tuple) else output
        if output.requires_grad:
            output.register_hook(partial(self._count, index, layer, "gradient"))

    def _count(self, index: int, layer: nn.Module, role: Role, values: Tensor | None) -> None:
        if values is None or not values.numel() or (index, role) in self._seen:  # A recompute shows it again.
            return
        self._seen.add((index, role))
        backend = self._backend
        scale = backend.stored_scale(layer, role)
        counts = count_lost(values, backend.options.recipe, backend.format_of(role), scale, role == "weight")
        self.counts[index, ROLES.index(role)] = counts
