"""Run a replica of a block once on the CPU, and record which module got which tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from composer_ext.core.fusion.deferred import DESCRIPTIONS
from composer_ext.core.fusion.replica import sample_arguments
from composer_ext.core.fusion.settings import settings_of
from composer_ext.core.recompute.tensors import take_tensors

# These functions take a tensor's values out of torch.
_READS_OUT = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")


def is_norm_shaped(module: nn.Module) -> bool:
    """It has no child, and weights that are all vectors."""
    return next(module.children(), None) is None and {tensor.dim() for tensor in module.parameters()} == {1}


@dataclass
class ModuleCall:
    arguments: tuple[Any, ...]
    random_state: Tensor
    output: Any = None
    first_output: Any = None
    """For a linear layer, the output before anything could change it in place."""
    drew_random_numbers: bool = False
    saved_so_far: int = 0
    """How many tensors the block had saved for backward when the call ended."""
    computed_more: bool = False
    """It computed something that its output does not depend on, such as an auxiliary loss."""


class Dataflow(TorchFunctionMode):
    """Linear layers are not computed: they return random values of every size, so that a clamp would show."""

    def __init__(self, replica: nn.Module) -> None:
        super().__init__()
        self.modules = dict(replica.named_modules())
        self.saved = 0
        self._calls: dict[str, list[ModuleCall]] = defaultdict(list)
        self._read: dict[int, Tensor] = {}
        # Each operation's input and output tensors.
        self._operations: list[tuple[list[Tensor], list[Tensor]]] = []
        self._generator = torch.Generator().manual_seed(0)
        hidden, keywords = sample_arguments(replica, torch.device("cpu"))
        self.tokens = hidden.shape[:-1].numel()
        for name, module in self.modules.items():
            is_stub = type(module) is nn.Linear and "forward" not in vars(module)
            forward = partial(self._stub, name, module.out_features) if is_stub else module.forward
            vars(module)["forward"] = partial(self._record, name, forward)
        before = {name: settings_of(module) for name, module in self.modules.items()}
        with self, saved_tensors_hooks(self._save, lambda nothing: nothing):
            result = replica(hidden.clone(), **keywords)
        self._note_reads([result, *(value for module in self.modules.values() for value in vars(module).values())])
        self.changed = {name for name, module in self.modules.items() if settings_of(module) != before[name]}
        for module in self.modules.values():
            del vars(module)["forward"]

    def single_calls(self) -> Iterator[tuple[str, ModuleCall]]:
        """The modules that were called once, on one tensor, in the order in which they started."""
        for name, (call, *others) in self._calls.items():
            if name and not others and len(call.arguments) == 1 and isinstance(call.arguments[0], Tensor):
                yield name, call

    def readers(self, tensor: Tensor) -> list[str] | None:
        """The linear layers that got this tensor, or None if anything else read its values."""
        if id(tensor) in self._read:
            return None
        calls = ((name, call) for name, calls in self._calls.items() for call in calls)
        return [name for name, call in calls if call.first_output is not None and call.arguments[0] is tensor]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) not in DESCRIPTIONS:  # type: ignore[attr-defined]
            self._note_reads((args, kwargs))
        result = func(*args, **(kwargs or {}))
        inputs, outputs = take_tensors((args, kwargs))[0], take_tensors(result)[0]
        if inputs and (outputs or name in _READS_OUT):
            self._operations.append((inputs, outputs))
        return result

    def _all_lead_to(self, output: Any, start: int) -> bool:
        needed = {id(tensor) for tensor in take_tensors(output)[0]}
        for inputs, outputs in reversed(self._operations[start:]):
            if needed.isdisjoint(map(id, outputs)):
                return False
            needed.update(map(id, inputs))
        return True

    def _note_reads(self, values: Any) -> None:
        self._read.update({id(tensor): tensor for tensor in take_tensors(values)[0]})

    def _record(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = ModuleCall((*args, *kwargs.values()), torch.get_rng_state())
        self._calls[name].append(call)
        start = len(self._operations)
        call.output = forward(*args, **kwargs)
        call.computed_more = not self._all_lead_to(call.output, start)
        call.drew_random_numbers = not torch.equal(call.random_state, torch.get_rng_state())
        call.saved_so_far = self.saved
        if is_norm_shaped(self.modules[name]) and not any(call.output is given for given in call.arguments):
            self._read.pop(id(call.output), None)  # What a norm does to its own result, such as a cast, is part of it.
        return call.output

    def _stub(self, name: str, width: int, input: Tensor) -> Tensor:
        rows, start = input.shape[:-1], len(self._operations)
        sizes = torch.logspace(-1, 2.5, rows.numel(), dtype=torch.float32).view(*rows, 1)
        values = torch.randn(*rows, width, generator=self._generator, dtype=torch.float32) * sizes
        self._calls[name][-1].first_output = values
        self.saved += 1
        output = values.requires_grad_().clone()
        self._operations[start:] = [([input], [output])]
        return output

    def _save(self, tensor: Tensor) -> None:
        self.saved += 1
