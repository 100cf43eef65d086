"""Follow fake tensors through torch's dispatcher: which storages are alive, and how long each operation would take."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_ext.compat.tracing import (
    READ_NUMBER,
    CompilableMode,
    DataDependentOutputException,
    FakeTensor,
    count_flops,
    is_view,
    tree_flatten,
    tree_unflatten,
    writes_in_place,
)
from composer_ext.parallel import sequence_split  # noqa: F401  It defines all_to_all.
from composer_ext.planner.hardware import Hardware
from composer_ext.planner.timeline import ACTIVATIONS, COPIES, LOSS, TRACED, WEIGHTS, Event, Mark, Timeline, Work

aten = torch.ops.aten

# Declared as views, but they may copy. They get here undecomposed from inside a wrapper such as torchao's.
_MAY_COPY = (aten.to, aten.contiguous, aten.reshape, aten.flatten)
_ALL_TO_ALL = torch.ops.composer_ext.all_to_all.default
_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


class Recorder(CompilableMode):
    """Builds a timeline from what runs while it is entered."""

    # Of the work since the last mark.
    _peak: tuple[int, ...]
    _seconds: float
    _flops: int
    _waiting: float

    def __init__(self, hardware: Hardware, weights: Iterable[Tensor] = (), last_block: str | None = None) -> None:
        """What is made between the forward and the backward of `last_block` counts as the loss."""
        super().__init__()
        self.timeline: Timeline = []
        self.fused = False
        """While true, results are intermediates that a compiler would not write to memory."""
        self._hardware, self._last_block = hardware, last_block
        self._kind, self._in_backward = ACTIVATIONS, False
        self._kinds = {id(storage): WEIGHTS for storage in _storages(weights)}
        self._releases: dict[int, Callable[[], Any]] = {}
        self._begin_work()

    def mark(self, event: Event, name: str) -> None:
        self.flush()
        self.timeline.append(Mark(event, name))
        self._in_backward |= event == "backward_start"
        if name == self._last_block:
            self._kind = LOSS if event == "forward_end" else ACTIVATIONS

    def flush(self) -> Work:
        work = Work(self._peak, tuple(self._net.values()), self._seconds, self._flops, self._waiting)
        if work.seconds or any(work.net) or any(work.peak):
            self.timeline.append(work)
        self._begin_work()
        return work

    def watch(self, module: nn.Module, name: str) -> list[RemovableHandle]:
        """Mark the module's forward and backward, at the places where FSDP's hooks would run."""

        @torch.compiler.disable
        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            self.mark("forward_start", name)
            return _on_gradient((args, kwargs), partial(self.mark, "backward_end", name))

        @torch.compiler.disable
        def after(_: nn.Module, __: Any, output: Any) -> Any:
            self.mark("forward_end", name)
            return _on_gradient(output, partial(self.mark, "backward_start", name))

        return [module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after)]

    def watch_gradient(self, parameter: Tensor, name: str) -> RemovableHandle:
        """Hand the gradient over to the replay, which knows how long sharding keeps it."""

        def arrived(parameter: Tensor) -> None:
            # Autograd still refers to the storage, which must not be counted both here and there.
            if parameter.grad is not None and (release := self._releases.get(id(parameter.grad.untyped_storage()))):
                release()
            parameter.grad = None
            self.mark("gradient", name)

        return parameter.register_post_accumulate_grad_hook(arrived)

    @torch.compiler.disable
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(kind, FakeTensor) and kind is not Tensor for kind in types):
            return NotImplemented  # A wrapper such as torchao's FP8 tensor comes back as operations on its parts.
        kwargs = kwargs or {}
        try:
            result = func(*args, **kwargs)
        except DataDependentOutputException:
            # A fake tensor has no value. Such reads are checks of the input and step counts, which 1 satisfies.
            return 1.0 if func is READ_NUMBER.default and args[0].is_floating_point() else True
        if (func.is_view and func.overloadpacket not in _MAY_COPY) or not (outputs := list(_tensors([result]))):
            return result
        inputs = list(_tensors([*args, *kwargs.values()]))
        sources = {id(storage): storage for storage in _storages(inputs)}
        fresh = {id(storage): storage for storage in _storages(outputs) if id(storage) not in sources}
        copied = self._kind != LOSS and sources and all(self._kinds.get(key) in (WEIGHTS, COPIES) for key in sources)
        for key, storage in fresh.items():
            kind, size = COPIES if copied else self._kind, 0 if self.fused else storage.nbytes()
            self._kinds[key] = kind
            self._net[kind] += size
            # A fused result stands for its inputs, which live until the kernel that uses it has run.
            self._releases[key] = weakref.finalize(storage, self._free, key, size, sources if self.fused else None)
        # Autograd sums gradients in place, but not under a dispatch mode.
        in_place = self._in_backward and func is aten.add.Tensor and not (is_view(args[0]) or torch.is_grad_enabled())
        if not in_place and sum(self._net.values()) > sum(self._peak):
            self._peak = tuple(self._net.values())
        if not self.fused and func.overloadpacket not in _ALLOCATORS and (fresh or writes_in_place(func)):
            count = count_flops(func.overloadpacket, args, kwargs, result)
            moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *outputs))
            self._flops += count
            self._seconds += self._hardware.seconds(count, moved, inputs[0].element_size() if inputs else 4)
        if func is _ALL_TO_ALL:
            waited = self._hardware.exchange_seconds(args[0].nbytes, len(args[0]))
            self._seconds += waited
            self._waiting += waited
        return result

    def _free(self, key: int, size: int, _: object) -> None:
        self._net[self._kinds.pop(key)] -= size
        del self._releases[key]

    def _begin_work(self) -> None:
        self._net = dict.fromkeys(TRACED, 0)
        self._peak = (0,) * len(TRACED)
        self._seconds, self._flops, self._waiting = 0.0, 0, 0.0


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors)


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *gradients


def _on_gradient(tree: Any, callback: Callable[[], None]) -> Any:
    """`tree`, with `callback` to be run once the gradients of all its tensors are there."""
    leaves, structure = tree_flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not places or not torch.is_grad_enabled():
        return tree
    for index, tensor in zip(places, _OnGradient.apply(callback, *(leaves[index] for index in places)), strict=True):
        leaves[index] = tensor
    return tree_unflatten(leaves, structure)
