"""Count each expert's tokens, and the values that FP8 loses in the experts' matmuls."""

from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_ext.compat.fusion import in_backward
from composer_ext.core.blocks import is_list
from composer_ext.core.experts import Mixture
from composer_ext.core.fp8.range_loss import ROLES, count_lost
from composer_ext.core.grouped.groups import Groups
from composer_ext.core.grouped.layer import GroupedExperts, Stage
from composer_ext.core.grouped.matmul import GroupedMatmul


class ExpertObserver:
    """Counts on the device, until `stop`."""

    def __init__(
        self,
        mixtures: Mapping[str, Mixture],
        grouped: Mapping[str, GroupedExperts],
        in_fp8: bool,
        device: torch.device,
    ) -> None:
        self._grouped, self._handles = grouped, list[RemovableHandle]()
        # By the name of a layer's experts, how many tokens each has had.
        self.loads: dict[str, Tensor] = {}
        # By the name of a matmul, what `count_lost` returns for each role.
        self.lost: dict[str, Tensor] = {}
        for mixture in mixtures.values():
            name, experts = next(iter(mixture.experts.items()))
            loads = self.loads[name] = torch.zeros(mixture.count, dtype=torch.int64, device=device)
            if name in grouped:
                grouped[name].observe = partial(self._observe, name)
                for stage in get_args(Stage) if in_fp8 and grouped[name].matmul.is_fp8 else ():
                    self.lost[f"{name}.{stage}"] = loads.new_zeros(len(ROLES), 3)
            elif is_list(experts):
                for load, expert in zip(loads, experts.children(), strict=True):
                    self._handles.append(expert.register_forward_pre_hook(partial(_count_rows, load)))
            else:  # Their matmuls are out of reach, so the router's choices are counted.
                self._handles.append(
                    mixture.router.register_forward_hook(partial(_count_choices, loads, mixture.top_k))
                )
        self._seen: set[tuple[str, str]] = set()

    def stop(self) -> None:
        for experts in self._grouped.values():
            experts.observe = None
        for handle in self._handles:
            handle.remove()

    def _observe(self, name: str, stage: Stage, rows: Tensor, output: Tensor, groups: Groups) -> None:
        if stage == "up" and not in_backward():
            self.loads[name] += groups.loads
        if (key := f"{name}.{stage}") in self.lost:
            count = partial(self._count, key, self._grouped[name].matmul, groups)
            count("input", rows)
            if output.requires_grad:
                output.register_hook(partial(count, "gradient"))

    @torch.no_grad()
    def _count(self, key: str, matmul: GroupedMatmul, groups: Groups, role: Any, values: Tensor | None) -> None:
        if values is None or (key, role) in self._seen:  # A recompute shows it again.
            return
        self._seen.add((key, role))
        dtype, scale = matmul.gradient_format if role == "gradient" else torch.float8_e4m3fn, None
        if matmul.recipe == "tensorwise":  # Each expert has a scale of its own.
            experts, by_row = groups.expert_of_row(), values.abs().amax(1).float()
            amax = by_row.new_zeros(len(groups.ends)).scatter_reduce(0, experts, by_row, "amax")
            scale = (torch.finfo(dtype).max / amax)[experts, None]
        counts = count_lost(values, matmul.recipe, dtype, scale)
        counts[2] = groups.row_of_slot.numel() * values.shape[1]  # Without the padding.
        self.lost[key][ROLES.index(role)] = counts


def _count_rows(load: Tensor, expert: nn.Module, args: Any) -> None:
    if args and not in_backward():
        load += args[0].shape[:-1].numel()


def _count_choices(loads: Tensor, top_k: int | None, router: nn.Module, args: Any, output: Any) -> None:
    """A router gives its choices, or each expert's count as a list, or else scores whose largest are the choices."""
    if in_backward():
        return
    outputs = output if isinstance(output, tuple) else (output,)
    if counts := [it for it in outputs if isinstance(it, list) and len(it) == len(loads)]:
        loads += loads.new_tensor(counts[0])
        return
    matrices = [it.detach() for it in outputs if isinstance(it, Tensor) and it.dim() > 1]
    choices = [it for it in matrices if not it.is_floating_point() and it.shape[-1] == top_k]
    choices += [it.topk(top_k).indices for it in matrices if top_k and it.shape[-1] == len(loads)]
    if choices:
        loads += choices[0].flatten().bincount(minlength=len(loads))[: len(loads)]
