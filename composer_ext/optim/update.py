"""Adam-mini's update, on local tensors, in place."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from composer_ext.compat.optim import foreach_add_, foreach_div, foreach_lerp_, foreach_mul_, foreach_sqrt_


class Operands(NamedTuple):
    weight: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    block_means: Tensor
    step: int
    decays: bool


def update(operands: Sequence[Operands], lr: float, betas: tuple[float, float], eps: float, decay: float) -> None:
    beta1, beta2 = betas
    second_moments = [item.second_moment for item in operands]
    foreach_lerp_(second_moments, [item.block_means for item in operands], 1 - beta2)
    denominators = foreach_div(second_moments, [1 - beta2**item.step for item in operands])
    foreach_sqrt_(denominators)
    foreach_add_(denominators, eps)

    foreach_lerp_([item.first_moment for item in operands], [item.gradient for item in operands], 1 - beta1)
    if lr * decay and (decayed := [item.weight for item in operands if item.decays]):
        foreach_mul_(decayed, 1 - lr * decay)
    for item, denominator in zip(operands, denominators, strict=True):
        item.weight.addcdiv_(item.first_moment, denominator, value=-lr / (1 - beta1**item.step))
