"""Adam-mini's update, on local tensors, in place.

torch's `_foreach` functions, which its own optimizers use, have no public names. On a GPU each covers many tensors
with one kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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
    torch._foreach_lerp_(second_moments, [item.block_means for item in operands], 1 - beta2)
    denominators = torch._foreach_div(second_moments, [1 - beta2**item.step for item in operands])
    torch._foreach_sqrt_(denominators)
    torch._foreach_add_(denominators, eps)

    torch._foreach_lerp_([item.first_moment for item in operands], [item.gradient for item in operands], 1 - beta1)
    if lr * decay and (decayed := [item.weight for item in operands if item.decays]):
        torch._foreach_mul_(decayed, 1 - lr * decay)
    for item, denominator in zip(operands, denominators, strict=True):
        item.weight.addcdiv_(item.first_moment, denominator, value=-lr / (1 - beta1**item.step))
