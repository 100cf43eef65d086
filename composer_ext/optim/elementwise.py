"""Optimizers that update each element by itself, so that every rank works on its own shard.

The decoupled ones' weight decay follows the schedule but not the size of the learning rate. The class names and state
are those of torch's, Composer's and llm-foundry's, so checkpoints resume in either direction.
"""

from collections.abc import Callable
from typing import Any

import torch
from composer import optim
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from composer_ext.core.dtensors import local


class AdamW(torch.optim.AdamW):
    """torch's optimizer, fused. `fused=True` would refuse a model that is still on the meta device."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        for group in self.param_groups:
            step_adamw(self, group, group["weight_decay"])
        return loss


class DecoupledAdamW(optim.DecoupledAdamW):
    """Composer's optimizer, with its loop over parameters replaced by torch's fused kernel."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        for group in self.param_groups:
            step_adamw(self, group, group["weight_decay"] / group.setdefault("initial_lr", group["lr"]))
        return loss


class DecoupledLionW(Optimizer):
    """Lion (Chen et al., 2023): each weight moves by the learning rate, along the sign of a smoothed gradient."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        for group in self.param_groups:
            fast, slow = group["betas"]
            decay = group["weight_decay"] * group["lr"] / group["initial_lr"]
            for parameter in with_gradients(group):
                state = self.state[parameter]
                if not state:
                    state["exp_avg"] = torch.zeros_like(parameter)
                weight, gradient, average = map(local, (parameter, parameter.grad, state["exp_avg"]))
                if decay:
                    weight.mul_(1 - decay)
                weight.sub_(average.lerp(gradient, 1 - fast).sign_(), alpha=group["lr"])
                average.lerp_(gradient, 1 - slow)
        return loss


def step_adamw(optimizer: Optimizer, group: dict[str, Any], weight_decay: float) -> None:
    """One fused update of a group, in which a weight loses lr × `weight_decay` of itself."""
    parameters, amsgrad = with_gradients(group), group.get("amsgrad", False)
    states = [adamw_state(optimizer, parameter, amsgrad) for parameter in parameters]
    adamw(
        [local(parameter) for parameter in parameters],
        [local(parameter.grad) for parameter in parameters],
        [local(state["exp_avg"]) for state in states],
        [local(state["exp_avg_sq"]) for state in states],
        [local(state["max_exp_avg_sq"]) for state in states if amsgrad],
        [state["step"] for state in states],
        fused=True,
        amsgrad=amsgrad,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=weight_decay,
        eps=group["eps"],
        maximize=False,
    )


def adamw_state(optimizer: Optimizer, parameter: Tensor, amsgrad: bool = False) -> dict[str, Tensor]:
    state = optimizer.state[parameter]
    if "step" not in state:
        state["step"] = torch.zeros((), device=parameter.device)
        state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    if amsgrad and "max_exp_avg_sq" not in state:  # It may also be turned on at a resume.
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
    # Loading leaves the count on the CPU, and the kernel reads it beside the parameter.
    state["step"] = state["step"].to(parameter.device, torch.float32)
    return state


def run_closure(closure: Callable[[], Any] | None) -> Any:
    """Composer runs forward and backward inside the closure, so gradients exist only after it."""
    with torch.enable_grad():
        return closure() if closure else None


def with_gradients(group: dict[str, Any]) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None and parameter.requires_grad]
