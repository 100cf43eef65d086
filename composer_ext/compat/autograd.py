"""What autograd knows of a tensor, and has no public name for."""

import torch
from torch import Tensor
from torch.autograd.graph import Node


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose `grad` this node fills, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]
