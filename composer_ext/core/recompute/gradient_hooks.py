"""Keep the hooks that `register_hook` has put on a weight.

A Python autograd function that saves a weight under a checkpoint, as TE's layers and compiled code do, gets another
tensor back in backward. When that one is freed, torch drops the hooks of the weight itself, for good.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from composer_ext.compat.autograd import has_gradient_hooks, leaf_of, reattach_gradient_hooks
from composer_ext.core.recompute.tensors import take_tensors


def keep_gradient_hooks(weights: Iterable[Tensor], arguments: Any, result: Any) -> None:
    """Attach them again after each node that sends such a weight a gradient, before that gradient is added."""
    hooked = {id(weight): weight for weight in weights if has_gradient_hooks(weight)}
    if hooked:
        for node in nodes_between(take_tensors(arguments)[0], take_tensors(result)[0]):
            for child, _ in node.next_functions:
                if (weight := hooked.get(id(leaf_of(child)))) is not None:
                    node.register_hook(partial(_reattach, weight))


def nodes_between(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[Node]:
    seen = {None, *(tensor.grad_fn for tensor in inputs)}
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [child for child, _ in node.next_functions]


def _reattach(weight: Tensor, *_: Any) -> None:
    reattach_gradient_hooks(weight)
