"""Find the listed experts that had no token in a whole step.

Most of transformers' loops skip such an expert, so it has no gradient and the optimizer leaves it alone. A grouped
matmul gives it zeros. So each layer's loads are added up on the device, and read once at the end of the step. They
travel as the gradient of a tensor of their own: unlike a counter, that is right under any checkpoint and compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.core.grouped.layer import ATTRIBUTE


class Tallies:
    """For the layers whose own loop would skip an idle expert."""

    def __init__(self, model: nn.Module) -> None:
        owners: list[Any] = [module for module in model.modules() if ATTRIBUTE in vars(module)]
        self._layers = {vars(it)[ATTRIBUTE]: it.experts for it in owners if vars(it)[ATTRIBUTE].skips_idle}

    def start_step(self, device: str) -> None:
        for grouped, experts in self._layers.items():
            trains = any(parameter.requires_grad for parameter in experts.parameters())
            grouped.tally = torch.zeros(grouped.count, device=device, requires_grad=True) if trains else None

    def finish_step(self) -> tuple[list[nn.Module], list[Tensor]]:
        """The experts that were counted, and for each of their layers the loads on this rank."""
        counted: list[nn.Module] = []
        loads = []
        for grouped, experts in self._layers.items():
            tally, grouped.tally = grouped.tally, None
            if tally is not None:
                counted += experts
                loads.append(tally.detach() if tally.grad is None else tally.grad)
        return counted, loads
