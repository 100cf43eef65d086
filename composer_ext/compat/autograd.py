"""What autograd has no public name for."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import Node


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose `grad` this node fills, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor._base, torch.nn.Parameter)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """torch can add and remove a tensor's hooks, but not list them."""
    return bool(tensor._backward_hooks)


def reattach_gradient_hooks(tensor: Tensor) -> None:
    """Python's table of the hooks outlives autograd's, and assigning it fills autograd's anew."""
    tensor._backward_hooks = tensor._backward_hooks


@contextmanager
def closing_failed_checkpoint() -> Iterator[None]:
    """After an error in its forward, torch 2.7's non-reentrant checkpoint stays open for as long as the error is held.

    Until then it takes every tensor that autograd saves, and at last it removes whichever hook is on top.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(torch.utils.checkpoint):
                frame.clear()  # This drops, and so closes, the generator that holds the hook.
        raise
