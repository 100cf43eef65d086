"""Which parameters a rank has used in a step, and zeros in place of the gradients that it lacks.

DDP and FSDP2 reduce the gradients that a rank has, by position. If two ranks have different ones, as when their tokens
go to different experts, the reduction hangs or mixes them up. So every rank hands in all of them.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer.utils import ensure_tuple, map_collection
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge, register_multi_grad_hook
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from composer_ext.compat.fsdp_gradients import (
    FlatPart,
    UnitParameter,
    call_when_backward_ends,
    flat_parts,
    gradient_dtype,
    unit_parameters,
)
from composer_ext.core.recompute.tensors import take_tensors
from composer_ext.errors import ComposerExtError

Gradients = Sequence[Tensor | None]


class Usage:
    """A parameter's index is the same on every rank. All that it tracks is on the host."""

    def __init__(self) -> None:
        self.used: set[int] = set()
        self.unit_calls: list[int] = []
        """FSDP's units, each as its first index, in the order of their forwards. A recompute is not counted."""
        self._in_backward = False
        self._hooks = ExitStack()
        # torch keeps the node that fills a parameter's `grad`, and so its hooks, only while something refers to it.
        self._nodes: dict[Tensor, Node] = {}

    def parameters(self) -> list[Tensor]:
        """As the optimizer holds them."""
        raise NotImplementedError

    def start_step(self) -> None:
        self.used, self.unit_calls, self._in_backward = set(), [], False

    def start_backward(self, loss: Any) -> Any:
        """Returns the loss to run it from."""
        self._in_backward = True
        return loss

    def finish_backward(self) -> None:
        """It may be called more than once."""
        self._in_backward = False

    def require_skippable(self, index: int) -> None:
        """No rank used this parameter, so the optimizer must be able to leave it alone."""

    def close(self) -> None:
        self._hooks.close()
        self._nodes.clear()

    def _watch(self, index: int, parameter: Tensor) -> None:
        with torch.enable_grad():
            node = self._nodes[parameter] = get_gradient_edge(parameter).node
        # Not a pre-hook, which torch drops when a checkpoint's recompute has saved the parameter.
        hook = node.register_hook(lambda _, gradients: self._note_gradient(index, gradients))
        self._hooks.callback(hook.remove)

    def _note_gradient(self, index: int, gradients: Gradients) -> None:
        if gradients[0] is not None:  # Autograd also runs a node to which no gradient came.
            self.used.add(index)

    def _watch_unit(self, module: nn.Module, indices: range) -> None:
        @torch.compiler.disable
        def before_forward(_: nn.Module, *inputs: Any) -> None:
            if not self._in_backward:
                self.unit_calls.append(indices.start)
            self._on_gathered(indices, inputs)

        if indices:
            self._hooks.callback(module.register_forward_pre_hook(before_forward, with_kwargs=True).remove)

    def _on_gathered(self, indices: range, inputs: Any) -> None:
        """The unit's weights are whole, and its forward comes next."""


class DDPUsage(Usage):
    """DDP's own `find_unused_parameters` walks every forward's graph, and can't see into a reentrant checkpoint."""

    def __init__(self, model: DistributedDataParallel) -> None:
        super().__init__()
        self._model, self._parameters = model, list(model.parameters())
        self._awaited: dict[int, Tensor] = {}

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def start_backward(self, loss: Any) -> Any:
        self._awaited = {index: it for index, it in enumerate(self._parameters) if it.requires_grad}
        for index, parameter in self._awaited.items():
            if parameter not in self._nodes:
                self._watch(index, parameter)
        return loss

    def finish_backward(self) -> None:
        if not self._model.require_backward_grad_sync:
            # Composer's `forced_sync` reduces, by itself, each gradient that exists.
            for parameter in self._parameters:
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        elif missing := list(self._awaited.values()):
            # DDP sends its buckets in a fixed order, each once all its gradients have come. This brings the rest.
            used = set(self.used)
            torch.autograd.backward(missing, [it.new_zeros(()).expand_as(it) for it in missing])
            self.used = used
        self._awaited = {}

    def _note_gradient(self, index: int, gradients: Gradients) -> None:
        super()._note_gradient(index, gradients)
        self._awaited.pop(index, None)


class FSDP2Usage(Usage):
    """Zeros are made just before FSDP takes a unit's gradients, so a parameter that is used costs no kernel more.

    FSDP takes them when backward reaches the unit's inputs or, if none needs a gradient, when backward ends.
    """

    def __init__(self, units: Sequence[nn.Module]) -> None:
        super().__init__()
        self._members: list[UnitParameter] = []
        self._gathered: dict[int, Tensor] = {}
        for unit in units:
            start = len(self._members)
            self._members += unit_parameters(unit)
            self._watch_unit(unit, range(start, len(self._members)))

    def parameters(self) -> list[Tensor]:
        return [member.sharded for member in self._members]

    def start_backward(self, loss: Any) -> Any:
        # Backward reaches a clone before any hook of FSDP's, so our call is queued before FSDP's own.
        loss = map_collection(super().start_backward(loss), torch.clone)
        register_multi_grad_hook(
            [term for term in ensure_tuple(loss) if term.requires_grad],
            lambda _: call_when_backward_ends(partial(self._add_zeros, self._gathered)),
            mode="any",
        )
        return loss

    def _on_gathered(self, indices: range, inputs: Any) -> None:
        for index in indices:
            if (gathered := self._members[index].gathered).requires_grad and gathered not in self._nodes:
                self._gathered[index] = gathered
                self._watch(index, gathered)
        for node in {tensor.grad_fn for tensor in take_tensors(inputs)[0] if tensor.grad_fn}:
            node.register_prehook(lambda _: self._add_zeros(indices))

    def _add_zeros(self, indices: Iterable[int]) -> None:
        """In every microbatch: torch 2.7 can't reduce a new bf16 gradient with ones that have waited in fp32."""
        for index in indices:
            if (gathered := self._gathered.get(index)) is None or gathered.grad is not None:
                continue
            if gathered.requires_grad and not self._members[index].gradient_is_taken:
                gathered.grad = torch.zeros(gathered.shape, dtype=gradient_dtype(gathered), device=gathered.device)


class FSDP1Usage(Usage):
    """A unit's gradient is one flat tensor, which has zeros already where a weight was unused."""

    def __init__(self, wrappers: Sequence[FullyShardedDataParallel]) -> None:
        super().__init__()
        self._parts: list[FlatPart] = []
        for wrapper in wrappers:
            start = len(self._parts)
            self._parts += flat_parts(wrapper)
            self._watch_unit(wrapper.module, range(start, len(self._parts)))

    def parameters(self) -> list[Tensor]:
        return [part.parameter for part in self._parts]

    def require_skippable(self, index: int) -> None:
        if not self._parts[index].is_original and self._parts[index].parameter.grad is not None:
            raise ComposerExtError(
                f"No rank used `{self._parts[index].name}` in this step, and the optimizer can't leave it alone.",
                "Without `use_orig_params`, FSDP1 gives the optimizer one flat parameter for each unit, so weight "
                "decay and momentum would move it.",
                "Set `use_orig_params: true` in the FSDP config, or use FSDP2.",
                id="unused-in-flat-parameter",
            )

    def _on_gathered(self, indices: range, inputs: Any) -> None:
        for index in indices:
            part = self._parts[index]
            if node := getattr(part.owner, part.attribute).grad_fn:
                node.register_prehook(partial(self._note_gradient, index))


def track_usage(model: nn.Module) -> Usage | None:
    """None where there is nothing to do: in one process, and where DDP looks for unused parameters itself."""
    if isinstance(model, DistributedDataParallel):
        return None if model.find_unused_parameters else DDPUsage(model)
    if wrappers := [module for module in model.modules() if isinstance(module, FullyShardedDataParallel)]:
        return FSDP1Usage(wrappers)
    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    return FSDP2Usage(units) if units else None
