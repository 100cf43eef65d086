"""At start-up, compare a replica of a layer's experts in grouped form with one in the model's own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from composer_ext.core.fusion.replica import reseed
from composer_ext.core.recompute.tensors import take_tensors

# The replicas' experts are this narrow inside, so that hundreds of them take little memory.
INNER_WIDTH = 2
TOKENS = 16
_TOLERANCE = 1e-3


def agree(original: nn.Module, grouped: nn.Module, arguments: Sequence[Tensor]) -> bool:
    """In their outputs, their writes to the arguments and those arguments' gradients, on the same random numbers."""
    expected = _results(original, arguments)
    actual = _results(grouped, arguments)
    return [it.shape for it in actual] == [it.shape for it in expected] and all(
        (one - other).norm() <= _TOLERANCE * other.norm() for one, other in zip(actual, expected, strict=True)
    )


def _results(module: nn.Module, arguments: Sequence[Tensor]) -> list[Tensor]:
    reseed(torch.device("cpu"))
    leaves = [argument.clone().requires_grad_(argument.is_floating_point()) for argument in arguments]
    given = [leaf.clone() for leaf in leaves]
    outputs, _ = take_tensors(module(*given))
    loss = torch.stack([(output * torch.randn(output.shape)).sum() for output in outputs]).sum()
    return [*outputs, given[0], *torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])]
