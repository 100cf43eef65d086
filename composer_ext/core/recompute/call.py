"""One call of a checkpointed module: its forward now, and its recompute during backward."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat.autograd import closing_failed_checkpoint
from composer_ext.compat.modules import substituted
from composer_ext.core.recompute.keep import Keeper
from composer_ext.core.recompute.stash import Stashed, require_unchanged, versions
from composer_ext.core.recompute.tensors import put_tensors, take_tensors

# A backend's checkpoint: (module, function, *tensors, reentrant).
Checkpoint = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Call:
    """The non-reentrant call, and what the reentrant one shares with it."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, keeper: Keeper | None, offload: bool
    ) -> None:
        self.module, self._forward, self._keeper, self._offload = module, forward, keeper, offload
        self._arguments: Arguments | None = arguments
        self.inputs, self._template = take_tensors(arguments)

    def run(self, checkpoint: Checkpoint) -> Any:
        # Held here because TE's non-reentrant checkpoint would neither offload them nor notice a write.
        stashed = [self.stash(tensor) for tensor in self.inputs]

        def function(anchor: Tensor) -> Any:
            return self.recompute([item.get() for item in stashed]) if self.forward_is_done else self.forward()

        with closing_failed_checkpoint():
            return checkpoint(self.module, function, self.anchor(), reentrant=False)

    @property
    def forward_is_done(self) -> bool:
        return self._arguments is None

    def anchor(self) -> Tensor:
        """An empty input that needs a gradient. It also tells the checkpoint which device's generator to replay."""
        return torch.empty(0, device=[*self.inputs, *self.module.parameters()][-1].device, requires_grad=True)

    def stash(self, tensor: Tensor) -> Stashed:
        # Masks and positions are shared by all blocks: copying them for each would free nothing.
        return Stashed(tensor, self._offload and (tensor.requires_grad or tensor is self.inputs[0]))

    def forward(self) -> Any:
        assert self._arguments is not None
        (args, kwargs), self._arguments = self._arguments, None
        inputs, self.inputs = self.inputs, []
        before = versions(inputs)
        with self._keeper or nullcontext():
            result = self._forward(self.module, *args, **kwargs)
        require_unchanged(inputs, before)
        if self._keeper:
            self._keeper.finish_forward(take_tensors(result)[0], self._offload)
        return result

    def recompute(self, inputs: list[Tensor]) -> Any:
        args, kwargs = put_tensors(self._template, inputs)
        # Running statistics must advance once for each forward, so the recompute gets copies.
        statistics = {
            (norm, name): buffer.clone()
            for norm in self.module.modules()
            if getattr(norm, "track_running_stats", False)
            for name, buffer in norm.named_buffers(recurse=False)
        }
        with substituted(statistics), self._keeper or nullcontext():
            return self._forward(self.module, *args, **kwargs)
