"""Optimizer state from other releases. In the first, Adam-mini kept a second moment for each element of an expert."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import Metadata

from composer_ext.core.dtensors import local
from composer_ext.errors import ComposerExtError
from composer_ext.optim.block_means import zero_second_moment
from composer_ext.optim.blocks import Blocks


def require_known_version(optimizer: str, saved: int, newest: int) -> None:
    if saved > newest:
        raise ComposerExtError(
            f"This {optimizer} state was saved by a newer composer-ext.",
            f"Its format has version {saved}, and this release reads up to {newest}.",
            "Upgrade composer-ext, or load the weights only.",
            id="newer-format",
        )


def by_row(moment: Tensor, parameter: Tensor, blocks: Blocks) -> Tensor:
    """The mean of a row's moments is the moment that the row would have had."""
    within_row = [dim for dim in range(parameter.ndim) if dim not in blocks.row_dims]
    result = zero_second_moment(parameter, blocks)
    local(result).copy_(local(moment).mean(within_row, keepdim=True))
    return result


def expect_saved_moments(to_load: dict[str, Any], metadata: Metadata) -> None:
    """A sharded checkpoint is read into the run's own state, so that must have the saved shapes."""
    states = to_load.get("state", {}).get("optimizers", {}).get("AdamMini", {}).get("state", {})
    for name, state in states.items():
        saved = metadata.state_dict_metadata.get(f"state.optimizers.AdamMini.state.{name}.exp_avg_sq")
        if getattr(saved, "size", None) == state["exp_avg"].shape != state["exp_avg_sq"].shape:
            # A new dict, since the old one is the optimizer's own.
            states[name] = state | {"exp_avg_sq": torch.zeros_like(state["exp_avg"], dtype=state["exp_avg_sq"].dtype)}
