"""The reentrant call, made exact.

A reentrant checkpoint is one autograd node that knows only positional tensors. It runs its forward without a graph,
and a backward of its own inside the real one. Left to itself it loses the gradients of keyword and nested tensors,
and of all weights when no input needs one, and it adds gradients up in another order than plain autograd does.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from composer_ext.compat.autograd import leaf_of
from composer_ext.compat.modules import substituted
from composer_ext.core.recompute.call import Call, Checkpoint
from composer_ext.core.recompute.stash import Stashed
from composer_ext.core.recompute.tensors import put_tensors, take_tensors
from composer_ext.errors import ComposerExtError

# A tensor is passed this many times, so that each of its uses can return its gradient separately.
_USES = 8


@dataclass
class History:
    """What a module's earlier calls have shown."""

    # Its parameters get gradients from elsewhere too, so theirs must join those in the outer backward.
    shares_parameters: bool = False
    # Its forward needs a graph, if one that saves nothing: to catch escaping tensors, and to see which need gradients.
    needs_graph: bool = True
    awaits_backward: bool = False


def run_reentrant(call: Call, checkpoint: Checkpoint, history: History, always_graph: bool) -> Any:
    history.shares_parameters |= history.awaits_backward
    history.awaits_backward = True
    homes = _trainable(call.module) if history.shares_parameters else {}
    input_count = len(call.inputs)
    tensors = [*call.inputs, *{id(parameter): parameter for parameter in homes.values()}.values()]
    counts = [_USES if tensor.requires_grad else 1 for tensor in tensors]
    positions = {id(tensor): index for index, tensor in enumerate(tensors)}
    home_positions = {home: positions[id(parameter)] for home, parameter in homes.items()}
    # For each output, the input that it merely is, if any; whether it needs a gradient; whether it got one.
    echoes: list[int | None] = []
    differentiable: list[bool] = []
    used: list[bool] = []
    templates: list[Any] = []

    def forward(anchor: Tensor) -> tuple[Tensor, ...]:
        with_graph = history.needs_graph or always_graph
        saved: WeakSet[_NotSaved] = WeakSet()
        with torch.set_grad_enabled(with_graph), saved_tensors_hooks(partial(_NotSaved, saved), _escaped):
            outputs, template = take_tensors(call.forward())
        templates.append(template)
        echoes.extend(positions.get(id(output)) for output in outputs)
        differentiable.extend(output.requires_grad or not with_graph for output in outputs)
        outputs = [output.detach() for output in outputs]
        # With the outputs detached, only a tensor that left the module on the side still holds the graph.
        history.needs_graph = len(saved) > 0 or any(
            output.is_floating_point() and echo is None and not needed
            for output, echo, needed in zip(outputs, echoes, differentiable, strict=True)
        )
        return *outputs, anchor.detach()

    def recompute(anchor: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
        history.awaits_backward = False
        copies = iter(flat)
        slots = [[next(copies) for _ in range(count)] for count in counts]
        with substituted({home: slots[position][0] for home, position in home_positions.items()}):
            outputs, _ = take_tensors(call.recompute([slot[0] for slot in slots[:input_count]]))
        # An output that nothing used must not turn missing gradients into zeros, which an optimizer treats otherwise.
        outputs = [output if is_used else output.detach() for output, is_used in zip(outputs, used, strict=False)]
        _separate_uses(outputs, slots)
        return *outputs, anchor

    def function(anchor: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
        return recompute(anchor, *flat) if call.forward_is_done else forward(anchor)

    def note_used(gradients: tuple[Tensor | None, ...]) -> None:
        used[:] = [gradient is not None for gradient in gradients]

    stashed = {id(tensor): call.stash(tensor) for tensor in tensors}
    flat = [tensor for tensor, count in zip(tensors, counts, strict=True) for _ in range(count)]
    with saved_tensors_hooks(lambda tensor: stashed.get(id(tensor)) or Stashed(tensor, False), Stashed.get):
        *outputs, anchor = checkpoint(call.module, function, call.anchor(), *flat, reentrant=True)
    stashed.clear()
    anchor.grad_fn.register_prehook(note_used)
    results = [
        tensors[echo] if echo is not None else output if needed else output.detach()
        for output, echo, needed in zip(outputs, echoes, differentiable, strict=True)
    ]
    return put_tensors(templates.pop(), results)


def _trainable(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Subclasses are left out: a sharded parameter's gradient is for FSDP to collect."""
    return {
        (owner, name): parameter
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.requires_grad and type(parameter) in (nn.Parameter, Tensor)
    }


def _separate_uses(outputs: list[Tensor], slots: list[list[Tensor]]) -> None:
    """Send each gradient that reaches an input to a copy of its own, in order of arrival.

    The outer backward then adds them one by one to what it has, as it would with no checkpoint.
    """
    by_leaf = {id(slot[0]): slot for slot in slots}
    pending: list[Node] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        edges = {}
        for index, (child, _) in enumerate(node.next_functions):
            if slot := by_leaf.get(id(leaf_of(child))):
                edges[index] = slot
            elif child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
        if edges:
            node.register_hook(partial(_divert, edges))


def _divert(edges: dict[int, list[Tensor]], gradients: Any, _: Any) -> tuple[Tensor | None, ...]:
    for index, slot in edges.items():
        if gradients[index] is not None:
            copy = next((copy for copy in slot if copy.grad is None), slot[-1])
            copy.grad = gradients[index] if copy.grad is None else copy.grad + gradients[index]
    return tuple(None if index in edges else gradient for index, gradient in enumerate(gradients))


class _NotSaved:
    """Stands where the first forward's graph would have saved a tensor."""

    def __init__(self, alive: WeakSet["_NotSaved"], tensor: Tensor) -> None:
        alive.add(self)


def _escaped(_: _NotSaved) -> NoReturn:
    raise ComposerExtError(
        "The loss depends on a tensor that left a checkpointed module other than as its output.",
        "The reentrant checkpoint would lose the gradient of a tensor that is stored in an attribute, a list or an "
        "object other than a tuple, dict or dataclass.",
        "Set `checkpoint.reentrant: false`, or return that tensor.",
        id="tensor-escaped",
    )
