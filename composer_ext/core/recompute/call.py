"""One call of a checkpointed module: its forward now, and its recompute during backward."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from composer_ext.compat.autograd import closing_failed_checkpoint
from composer_ext.core.recompute.choices import Choices
from composer_ext.core.recompute.guard import Comparison
from composer_ext.core.recompute.keep import Keeper
from composer_ext.core.recompute.offload import Group
from composer_ext.core.recompute.stash import Stashed, require_unchanged, versions
from composer_ext.core.recompute.state import Change, Snapshot
from composer_ext.core.recompute.tensors import put_tensors, take_tensors
from composer_ext.errors import ComposerExtError

# A backend's checkpoint: (module, function, *tensors, reentrant).
Checkpoint = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class History:
    """What a module's earlier calls have shown."""

    # Its parameters get gradients from elsewhere too, so theirs must join those in the outer backward.
    shares_parameters: bool = False
    awaits_backward: bool = False
    # The ids of the tensors that its forward overwrites, beyond those that a snapshot always copies.
    written: set[int] = field(default_factory=set)
    # Recomputed calls whose snapshots hold earlier graphs. A module that stores a tensor would chain them for ever.
    spent: WeakSet["Call"] = field(default_factory=WeakSet)


class Call:
    """The non-reentrant call, and what the reentrant one shares with it."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        arguments: Arguments,
        history: History,
        *,
        keeper: Keeper | None,
        comparison: Comparison | None,
        offload: Group | None,
    ) -> None:
        self.module, self._forward, self.history = module, forward, history
        self._keeper, self._comparison, self._offload = keeper, comparison, offload
        self._arguments: Arguments | None = arguments
        while history.spent:
            history.spent.pop()._release()
        self._released = False
        self._choices = Choices()
        self.inputs, self._template = take_tensors(arguments)
        self.snapshot = Snapshot(module, self._template, history.written, learns=comparison is not None)

    def run(self, checkpoint: Checkpoint) -> Any:
        # Held here because TE's non-reentrant checkpoint would neither offload them nor notice a write.
        stashed = [self.stash(tensor) for tensor in self.inputs]

        def function(anchor: Tensor) -> Any:
            return self.recompute([item.get() for item in stashed])[0] if self.forward_is_done else self.forward()

        # A recompute that is compared goes on to its outputs.
        with closing_failed_checkpoint(), set_checkpoint_early_stop(False) if self._comparison else nullcontext():
            return checkpoint(self.module, function, self.anchor(), reentrant=False)

    @property
    def forward_is_done(self) -> bool:
        return self._arguments is None

    def anchor(self) -> Tensor:
        """An empty input that needs a gradient. It also tells the checkpoint which device's generator to replay."""
        return torch.empty(0, device=[*self.inputs, *self.snapshot.parameters][-1].device, requires_grad=True)

    def stash(self, tensor: Tensor) -> Stashed:
        # Masks and positions are shared by all blocks: copying them for each would free nothing.
        return Stashed(tensor, self._offload if tensor.requires_grad or tensor is self.inputs[0] else None)

    def forward(self) -> Any:
        assert self._arguments is not None
        (args, kwargs), self._arguments = self._arguments, None
        inputs, self.inputs = self.inputs, []
        before = versions(inputs)
        with self._choices.following(replays=False):
            result = self._run(args, kwargs, self._comparison.forward if self._comparison else None)
        require_unchanged(inputs, before)
        self.snapshot.finish_forward()
        if self._keeper:
            self._keeper.finish_forward(take_tensors(result)[0], self._offload)
        return result

    def recompute(self, inputs: list[Tensor], with_stored: bool = False) -> tuple[Any, list[Change]]:
        """The result and, if asked for, the tensors that it stored on the side. `inputs` are leaves."""
        if self._released:
            raise ComposerExtError(
                f"{type(self.module).__name__} can't be recomputed a second time after another forward.",
                "It stores tensors in its attributes, and those of the earlier forward have been let go.",
                "Run every backward through a graph before the next forward, or detach what the module stores.",
                id="recomputed-too-late",
            )
        if with_stored or self.snapshot.with_graph:
            self.history.spent.add(self)
        args, kwargs = put_tensors(self._template, inputs)
        try:
            with self.snapshot.put_back(), self._choices.following(replays=True):
                result = self._run(args, kwargs, self._comparison.recompute if self._comparison else None)
                return result, self.snapshot.stored_with_graph() if with_stored else []
        finally:
            for leaf in inputs:
                if leaf.requires_grad:
                    leaf.register_hook(_refuse_leftover)

    def _release(self) -> None:
        self._released = True
        del self.snapshot, self._template

    def _run(self, args: Any, kwargs: Any, compared: Callable[[list[Tensor]], Any] | None) -> Any:
        outputs: list[Tensor] = []
        with compared(outputs) if compared else nullcontext(), self._keeper or nullcontext():
            result = self._forward(self.module, *args, **kwargs)
            if compared:
                outputs += take_tensors(result)[0]
        return result


def _refuse_leftover(gradient: Tensor | None) -> None:
    """No gradient belongs to a recompute's own inputs: the reentrant call sends them elsewhere."""
    if gradient is not None:
        raise ComposerExtError(
            "The loss depends on a tensor that a recompute left behind, and so counts it twice.",
            "A checkpointed module stores it where that can't be undone, such as in a hook's or a library's list.",
            "Return that tensor, store it in the module's attributes, or leave the module out of `checkpoint.targets`.",
            id="recompute-left-tensor",
        )
