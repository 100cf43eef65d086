"""The reentrant call, made exact.

A reentrant checkpoint is one autograd node that knows only positional tensors. It runs its forward without a graph,
and a backward of its own inside the real one. Left to itself it loses the gradients of keyword and nested tensors,
and of all weights when no input needs one, and it adds gradients up in another order than plain autograd does.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from composer_ext.compat.autograd import leaf_of
from composer_ext.compat.modules import substituted
from composer_ext.core.recompute.call import Call, Checkpoint
from composer_ext.core.recompute.gradient_hooks import keep_gradient_hooks, nodes_between
from composer_ext.core.recompute.places import Place
from composer_ext.core.recompute.stash import Stashed
from composer_ext.core.recompute.tensors import put_tensors, take_tensors
from composer_ext.errors import ComposerExtError

# A tensor is passed this many times, so that each of its uses can return its gradient separately.
_USES = 8


def run_reentrant(call: Call, checkpoint: Checkpoint) -> Any:
    history = call.history
    history.shares_parameters |= history.awaits_backward
    history.awaits_backward = True
    homes = _trainable(call.module) if history.shares_parameters else {}
    input_count = len(call.inputs)
    tensors = [*call.inputs, *{id(parameter): parameter for parameter in homes.values()}.values()]
    counts = [_USES if tensor.requires_grad else 1 for tensor in tensors]
    positions = {id(tensor): index for index, tensor in enumerate(tensors)}
    home_positions = {home: positions[id(parameter)] for home, parameter in homes.items()}
    # For each output: which input it passes through, if any, whether it needs a gradient, and if it got one.
    echoes: list[int | None] = []
    differentiable: list[bool] = []
    used: list[bool] = []
    templates: list[Any] = []
    stored: list[tuple[Place, Any]] = []
    stores = False

    def forward(anchor: Tensor) -> tuple[Tensor, ...]:
        # A graph that saves nothing shows which tensors need gradients, and catches those that escape. Without one,
        # the compiler and attention would also pick other kernels than the recompute will.
        with torch.enable_grad(), saved_tensors_hooks(_discard, _escaped):
            result = call.forward()
        # What the module has stored in its attributes leaves the checkpoint as outputs too.
        changes = call.snapshot.stored_with_graph()
        stored.extend((place, key) for place, key, _ in changes)
        outputs, template = take_tensors((result, [value for *_, value in changes]))
        templates.append(template)
        echoes.extend(positions.get(id(output)) for output in outputs)
        differentiable.extend(output.requires_grad for output in outputs)
        return *(output.detach() for output in outputs), anchor.detach()

    def recompute(anchor: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
        history.awaits_backward = False
        copies = iter(flat)
        slots = [[next(copies) for _ in range(count)] for count in counts]
        with substituted({home: slots[position][0] for home, position in home_positions.items()}):
            result, changes = call.recompute([slot[0] for slot in slots[:input_count]], with_stored=stores)
        outputs, _ = take_tensors((result, [value for *_, value in changes]))
        # An output that nothing used must not turn missing gradients into zeros, which an optimizer treats otherwise.
        outputs = [output if is_used else output.detach() for output, is_used in zip(outputs, used, strict=False)]
        _separate_uses(outputs, slots, call.snapshot.with_graph)
        keep_gradient_hooks(call.snapshot.parameters, (), outputs)
        return *outputs, anchor

    def function(anchor: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
        return recompute(anchor, *flat) if call.forward_is_done else forward(anchor)

    def note_used(gradients: tuple[Tensor | None, ...]) -> None:
        used[:] = [gradient is not None for gradient in gradients]

    stashed = {id(tensor): call.stash(tensor) for tensor in tensors}
    flat = [tensor for tensor, count in zip(tensors, counts, strict=True) for _ in range(count)]
    with saved_tensors_hooks(lambda tensor: stashed.get(id(tensor)) or Stashed(tensor), Stashed.get):
        *outputs, anchor = checkpoint(call.module, function, call.anchor(), *flat, reentrant=True)
    stashed.clear()
    anchor.grad_fn.register_prehook(note_used)
    results = [
        tensors[echo] if echo is not None else output if needed else output.detach()
        for output, echo, needed in zip(outputs, echoes, differentiable, strict=True)
    ]
    result, values = put_tensors(templates.pop(), results)
    for (place, key), value in zip(stored, values, strict=True):
        place.set(key, value)
    stores = bool(stored)
    stored.clear()
    return result


def _trainable(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Subclasses are left out: a sharded parameter's gradient is for FSDP to collect."""
    return {
        (owner, name): parameter
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.requires_grad and type(parameter) in (nn.Parameter, Tensor)
    }


def _separate_uses(outputs: list[Tensor], slots: list[list[Tensor]], earlier: list[Tensor]) -> None:
    """Send each gradient that reaches an input to a copy of its own, in order of arrival.

    The outer backward then adds them one by one to what it has, as it would with no checkpoint. `earlier` are the
    tensors that the module could read on the side, whose graph belongs to the outer backward.
    """
    by_leaf = {id(slot[0]): slot for slot in slots}
    outer = {tensor.grad_fn for tensor in earlier}
    for node in nodes_between((), outputs):
        if node in outer:
            _escaped(None)
        children = (by_leaf.get(id(leaf_of(child))) for child, _ in node.next_functions)
        if edges := {index: slot for index, slot in enumerate(children) if slot}:
            node.register_hook(partial(_divert, edges))


def _divert(edges: dict[int, list[Tensor]], gradients: Any, _: Any) -> tuple[Tensor | None, ...]:
    for index, slot in edges.items():
        if gradients[index] is not None:
            copy = next((copy for copy in slot if copy.grad is None), slot[-1])
            copy.grad = gradients[index] if copy.grad is None else copy.grad + gradients[index]
    return tuple(None if index in edges else gradient for index, gradient in enumerate(gradients))


def _discard(_: Tensor) -> None:
    return None


def _escaped(_: None) -> NoReturn:
    raise ComposerExtError(
        "The loss depends on a tensor that enters or leaves a checkpointed module on the side.",
        "The reentrant checkpoint would lose the gradient of a tensor that one module stores for another, or that "
        "a hook collects.",
        "Set `checkpoint.reentrant: false`, or pass that tensor as an argument and an output.",
        id="tensor-escaped",
    )
