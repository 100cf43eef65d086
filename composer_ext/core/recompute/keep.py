"""Keep the outputs of costly operations, so that a recompute skips them."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from composer_ext.compat.dispatch import TorchDispatchMode, is_attention, is_matmul, writes_in_place
from composer_ext.core.options import Keep
from composer_ext.core.recompute.offload import Group
from composer_ext.core.recompute.stash import Stashed
from composer_ext.core.recompute.tensors import put_tensors, take_tensors
from composer_ext.errors import ComposerExtError


@cache
def is_kept(keep: Keep, operation: Any) -> bool:
    return is_attention(operation) or (keep == "matmuls" and is_matmul(operation))


def traced_contexts(keep: Keep, on_kept: Callable[[], None]) -> Callable[[], Any]:
    """The `context_fn` by which torch.compile learns what to keep. A router's choices always are."""

    def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if operation is torch.ops.aten.topk.default:
            return CheckpointPolicy.MUST_SAVE
        if keep == "nothing" or not is_kept(keep, operation):
            return CheckpointPolicy.PREFER_RECOMPUTE
        on_kept()
        return CheckpointPolicy.MUST_SAVE

    def contexts() -> Any:
        return create_selective_checkpoint_contexts(policy)

    return contexts


class _Entry:
    """One run of a kept operation."""

    def __init__(self, operation: Any, result: Any, device: torch.device) -> None:
        self.operation, self.device = operation, device
        self.tensors, self.template = take_tensors(result)
        self.stashed: list[Stashed] | None = None
        random = torch.Tag.nondeterministic_seeded in operation.tags or operation.namespace != "aten"
        self.generator_state = default_generator(device).get_state() if random else None


class Keeper(TorchDispatchMode):
    """Records during an eager forward and replays during its recompute.

    torch's own selective checkpoint is not used here: it can't offload, it refuses an output that is later changed
    in place, and after skipping an attention with dropout it draws other random numbers than the forward did.
    """

    def __init__(self, keep: Keep) -> None:
        super().__init__()
        self.keep = keep
        self.entries: deque[_Entry] = deque()
        self._replaying = False

    def finish_forward(self, outputs: list[Tensor], offload: Group | None) -> None:
        self._forget(outputs)  # The caller may overwrite them, and nothing in the recompute needs them.
        for entry in self.entries:
            if entry.tensors:
                entry.stashed, entry.tensors = [Stashed(tensor.detach(), offload) for tensor in entry.tensors], []
        self._replaying = True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = is_kept(self.keep, operation)
        if kept and self._replaying and (entry := self._next(operation)).stashed:
            if entry.generator_state is not None:
                default_generator(entry.device).set_state(entry.generator_state)
            return put_tensors(entry.template, [stashed.get() for stashed in entry.stashed])
        result = operation(*args, **(kwargs or {}))
        if self._replaying:
            return result
        if kept:
            self.entries.append(_Entry(operation, result, args[0].device))
        elif writes_in_place(operation):
            self._forget(take_tensors((args[:1], (kwargs or {}).get("out")))[0])
        return result

    def _next(self, operation: Any) -> _Entry:
        if not self.entries or self.entries[0].operation is not operation:
            raise ComposerExtError(
                "A recompute ran other operations than its forward did.",
                "The block behaves differently from call to call, or backward went through it twice.",
                "Set `checkpoint.keep: nothing`.",
                id="recompute-differs",
            )
        return self.entries.popleft()

    def _forget(self, tensors: list[Tensor]) -> None:
        """Leave to the recompute every operation whose output shares memory with one of `tensors`."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        for entry in self.entries:
            if any(kept.untyped_storage() is storage for kept in entry.tensors for storage in storages):
                entry.tensors = []


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
