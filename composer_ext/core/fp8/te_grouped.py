"""Experts in FP8 on TE's GroupedLinear, which lies outside the model and is lent the weights for each call.

Under the delayed recipe they take their scales from the current values. An expert's tokens change from one microbatch
to the next, so its history would say little, and ranks would have to agree on experts that some of them never ran.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn

from composer_ext.compat import te as compat
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.grouped.groups import Groups
from composer_ext.core.grouped.matmul import GroupedMatmul, stacked


class TEGroupedMatmul(GroupedMatmul):
    traceable = False

    def __init__(self, name: str, recipe: Any, runs_in_fp8: Callable[[nn.Module, Tensor], bool]) -> None:
        self.recipe, self.tile = name, alignment(name)
        if name == "tensorwise":
            self.gradient_format = torch.float8_e5m2
        self._te_recipe, self._runs_in_fp8 = recipe, runs_in_fp8
        # These recipes have no state, so all blocks share one module for each shape.
        self._modules: dict[tuple[torch.Size, torch.dtype], Any] = {}
        self._last_read: tuple[Tensor, list[int]] | None = None

    def __call__(self, module: nn.Module, rows: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
        if not self._runs_in_fp8(module, rows):
            return super().__call__(module, rows, weights, groups)
        whole = stacked(weights, groups).contiguous()
        grouped = self._module_for(whole.shape, rows.dtype)
        lent = {f"weight{index}": weight for index, weight in enumerate(whole.unbind())}
        vars(grouped).update(lent)
        try:
            with compat.autocast(True, self._te_recipe):
                return grouped(rows, self._sizes(groups.ends, compat.reads_sizes_on_device(grouped)))
        finally:
            vars(grouped).update(dict.fromkeys(lent))

    def _module_for(self, shape: torch.Size, dtype: torch.dtype) -> Any:
        if (shape, dtype) not in self._modules:
            count, out_features, in_features = shape
            grouped = te.GroupedLinear(count, in_features, out_features, bias=False, device="meta")
            for index in range(count):
                delattr(grouped, f"weight{index}")
                # TE's stand-in for a missing bias is an empty tensor, which would stay on `meta`.
                vars(grouped)[f"bias{index}"] = torch.empty(0, device="cpu")
            self._modules[shape, dtype] = grouped
        return self._modules[shape, dtype]

    def _sizes(self, ends: Tensor, on_device: bool) -> Tensor | list[int]:
        """Reading them waits for the device, so a layer's second matmul has them from its first."""
        if on_device:
            return ends.diff(prepend=ends.new_zeros(1)).long()
        if self._last_read is None or self._last_read[0] is not ends:
            self._last_read = ends, ends.diff(prepend=ends.new_zeros(1)).tolist()
        return self._last_read[1]
