"""Tell which norm or activation a module computes from its values, whatever its class is called."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn

from composer_ext.core.fusion.spec import Norm

_NORM_PARAMETERS = ({"weight"}, {"weight", "bias"})


def identify_norm(name: str, module: nn.Module, width: int) -> Norm | None:
    """`module` must belong to a replica, whose weights are random."""
    parameters = dict(module.named_parameters())
    if parameters.keys() not in _NORM_PARAMETERS or any(tensor.shape != (width,) for tensor in parameters.values()):
        return None
    weight, bias = parameters["weight"], parameters.get("bias")
    # Some rows are small enough for epsilon to matter, and none has a mean of zero.
    x = (torch.randn(2, 8, width, dtype=torch.float32) + 1) * torch.logspace(-7, 3, 16).view(2, 8, 1).float()
    expected = module(x)
    epsilons = [value for value in vars(module).values() if type(value) is float]
    for kind, eps, zero_centered in product(("LayerNorm", "RMSNorm"), epsilons, (False, True)):
        norm = Norm(name, kind, eps, zero_centered)  # type: ignore[arg-type]
        if (bias is None or kind == "LayerNorm") and _agree(norm.compute(x, weight, bias), expected):
            return norm
    return None


def is_activation(activation: Callable[[Tensor], Tensor], hidden: Tensor, result: Tensor) -> bool:
    return hidden.shape[-1] % 2 == 0 and _agree(activation(hidden), result, floor=hidden.abs().amax(-1, keepdim=True))


def _agree(one: Tensor, other: Tensor, floor: Tensor | None = None) -> bool:
    """To fp32's rounding. The exact GELU is a hundred times further than that from its approximation."""
    slack = 2e-6 if floor is None else 2e-6 * floor.clamp(min=1).square()
    return one.shape == other.shape and bool(((one - other).abs() <= slack + 2e-5 * other.abs()).all())
