"""Optimizer state for parameters that have had no gradient yet. torch can't load a checkpoint that lacks it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

# These start from zero. With SGD's `dampening`, a zero buffer also dampens the parameter's first gradient.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


def add_idle_state(optimizer: Optimizer) -> None:
    """Gives them the state of no steps, in the form that the other parameters' state has."""
    for group in optimizer.param_groups:
        # Under FSDP1 a parameter is empty on the ranks that hold none of it, and has no state there.
        idle = [it for it in group["params"] if not optimizer.state.get(it) and it.requires_grad and it.numel()]
        if idle and (example := _example_state(optimizer, group)):
            for parameter in idle:
                optimizer.state[parameter] = {key: _initial(key, value, parameter) for key, value in example.items()}


def _example_state(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any] | None:
    """None where no parameter has state yet, and where the optimizer keeps more than plain moments and a count."""
    parameter = next((it for it in (*group["params"], *optimizer.state) if optimizer.state.get(it)), None)
    if parameter is None:
        return None
    state = optimizer.state[parameter]
    for key, value in state.items():
        is_plain = value is None or (type(value) in (Tensor, DTensor) and value.shape == parameter.shape)
        if key != "step" and not (key in _MOMENTS and is_plain):
            return None
    return state


def _initial(key: str, example: Any, parameter: Tensor) -> Any:
    if key == "step":
        return example * 0
    return None if example is None else torch.zeros_like(parameter)
