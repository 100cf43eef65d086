"""Experts in stacked parameters, which transformers 5 lets us run through its registry of implementations."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat import experts as compat
from composer_ext.compat.modules import shallow_copy
from composer_ext.core.fusion.replica import replicate
from composer_ext.core.grouped.compare import INNER_WIDTH, TOKENS, agree
from composer_ext.core.grouped.groups import Groups
from composer_ext.core.grouped.layer import ATTRIBUTE, GroupedExperts, Projection, Stage


class StackedExperts(GroupedExperts):
    def install(self, module: Any) -> None:
        super().install(module)
        compat.select_implementation(module, compat.register_implementation(_forward))

    def projection(self, module: Any, stage: Stage) -> Projection:
        name = _parameter_name(module, stage)
        weight = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        return Projection([weight.mT if module.is_transposed else weight], biases)

    def activate(self, module: Any, hidden: Tensor) -> Tensor:
        return compat.activate(module, hidden)

    def finish(self, module: Any, rows: Tensor, groups: Groups) -> Tensor:
        return compat.apply_norm(module, rows, groups.expert_of_row()) if compat.has_norm(module) else rows


def match_stack(module: Any, count: int) -> StackedExperts | str:
    """The grouped form, if a narrow replica gives transformers' own result in it. Otherwise the reason."""
    narrow = shallow_copy(module)
    inner_axis = {"up": 2, "down": 1} if module.is_transposed else {"up": 1, "down": 2}
    for stage in ("up", "down"):
        name = _parameter_name(module, stage)
        shape = list(getattr(module, name).shape)
        shape[inner_axis[stage]] = INNER_WIDTH * (2 if stage == "up" and module.has_gate else 1)
        setattr(narrow, name, nn.Parameter(torch.empty(shape, device="meta")))
        if stage == "up" and module.has_bias:
            setattr(narrow, f"{name}_bias", nn.Parameter(torch.empty(count, shape[inner_axis[stage]], device="meta")))
    original = replicate(narrow, torch.device("cpu"), matrices=True)
    compat.select_implementation(original, compat.REFERENCE)
    grouped = copy.deepcopy(original)
    StackedExperts(count).install(grouped)
    width = module.down_proj.shape[3 - inner_axis["down"]]
    arguments = torch.randn(TOKENS, width), torch.randint(count, (TOKENS, 2)), torch.rand(TOKENS, 2)
    if not agree(original, grouped, arguments):
        return "grouped matmuls would not give transformers' result"
    return StackedExperts(count)


def _parameter_name(module: Any, stage: str) -> str:
    return "gate_up_proj" if stage == "up" and module.has_gate else f"{stage}_proj"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return getattr(module, ATTRIBUTE).run(module, hidden_states, top_k_index, top_k_weights)
