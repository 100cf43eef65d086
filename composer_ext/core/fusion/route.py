"""Route the `forward` of fused modules, in place, through their groups."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fusion.deferred import Deferred, computed
from composer_ext.core.fusion.group import Group
from composer_ext.core.fusion.spec import Match
from composer_ext.core.fusion.tail import Tail
from composer_ext.errors import warn


@dataclass
class _RegionCall:
    """One call of a checkpointed module. Its recompute must fuse what its forward fused."""

    last: Group | None
    tail: Tail = field(default_factory=Tail)
    fused: dict[Group, bool] = field(default_factory=dict)


class Fusions:
    """All of a model's groups. A deep copy of the model has none, and runs unfused."""

    def __init__(
        self, blocks: Mapping[str, nn.Module], matches: Mapping[str, Match], backend: Backend, *, in_fp8: bool = True
    ) -> None:
        self.matches, self._backend = matches, backend
        self.groups = {
            name: [Group(blocks[name], fusion, backend, in_fp8) for fusion in match.fusions]
            for name, match in matches.items()
        }
        self._by_module: dict[nn.Module, Group] = {}
        self._computes = {group: partial(self._compute_norm, group) for group in self}
        self._call: _RegionCall | None = None
        self._said: set[str] = set()
        # One function for each role, so that all blocks still share their routes and compiled graphs.
        norm, projection = _as_forward(self._norm), _as_forward(self._projection)
        feed_forward = _when_deferred(_as_forward(self._feed_forward))
        for group in self:
            forwards = dict.fromkeys(group.projections, projection)
            if group.fusion.feed_forward:
                forwards = {group.parent: feed_forward}
            for module, forward in (forwards | ({group.norm: norm} if group.norm else {})).items():
                self._by_module[module] = group
                vars(module)["forward"] = MethodType(forward, module)
            group.note_forwards()

    def __iter__(self) -> Iterator[Group]:
        return (group for groups in self.groups.values() for group in groups)

    def fused(self) -> list[Group]:
        return [group for group in self if not group.unfused_because]

    def layers(self) -> set[nn.Module]:
        """The linear layers that run fused."""
        return {layer for group in self.fused() for layer in group.layers}

    def reasons(self) -> dict[str, int]:
        """Why layers are not fused, and in how many blocks."""
        counts: Counter[str] = Counter()
        for name, match in self.matches.items():
            obstacles = (group.unfused_because for group in self.groups[name] if group.unfused_because)
            counts.update(dict.fromkeys([*match.reasons, *obstacles], 1))
        return counts

    def check(self) -> None:
        """Unfuse now what the first forward would, so that the table is true."""
        for group in self:
            self._still_fused(group)

    def start_step(self) -> None:
        for group in self:
            group.forget_outputs()

    def checkpoint(self, module: nn.Module, function: Callable[..., Any], *tensors: Tensor, reentrant: bool) -> Any:
        """The backend's checkpoint, around what is fused."""
        call = _RegionCall(None if reentrant else self.last_in(module))

        def run(*tensors: Tensor) -> Any:
            with self._inside(call):
                return call.tail.run_region(function, *tensors)

        return self._backend.checkpoint(module, run, *tensors, reentrant=reentrant)

    def last_in(self, region: nn.Module) -> Group | None:
        """The feed-forward before which a recompute of this module can end."""
        groups = (self._by_module.get(module) for module in region.modules())
        return next((group for group in groups if group and _ends(group, region)), None)

    @contextmanager
    def _inside(self, call: _RegionCall) -> Iterator[None]:
        outer, self._call = self._call, call
        try:
            yield
        finally:
            self._call = outer

    def _norm(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        group, x = self._by_module.get(module), _only(args, kwargs)
        if group is None or not isinstance(x, Tensor) or not self._fuses(group, x):
            return _original(module, args, kwargs)
        group.forget_outputs()
        return Deferred(self._computes[group], x, group.norm.weight, getattr(group.norm, "bias", None))

    @torch.compiler.disable
    def _compute_norm(self, group: Group, x: Tensor) -> Tensor:
        self._unfuse(group, "the norm's output has other readers")
        return type(group.norm).forward(group.norm, x)

    def _projection(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        group, x, checkpointed = self._by_module.get(module), _only(args, kwargs), self._call is not None
        if group is not None:
            first = module is group.projections[0]
            if self._defers_to(group, x) or (not first and group.norm is None and group.has_output(module, x)):
                return group.project(module, x, checkpointed)
            if first and group.norm is None and isinstance(x, Tensor) and self._fuses(group, x):
                group.forget_outputs()
                return group.project(module, x, checkpointed)
        return _original(module, args, kwargs)

    def _feed_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        group, x, call = self._by_module.get(module), _only(args, kwargs), self._call
        if group is None or not self._defers_to(group, x):
            return _original(module, args, kwargs)
        return group.run(x, call is not None, call.tail if call and call.last is group else None)

    def _defers_to(self, group: Group, x: Any) -> bool:
        return isinstance(x, Deferred) and x.compute is self._computes[group]

    def _fuses(self, group: Group, x: Tensor) -> bool:
        if not (all(layer.training for layer in group.layers) and group.kernel.applies_to(x)):
            return False
        if self._call is None:
            return self._still_fused(group)
        if group not in self._call.fused:
            self._call.fused[group] = self._still_fused(group)
        return self._call.fused[group]

    def _still_fused(self, group: Group) -> bool:
        if not group.unfused_because and (obstacle := next(group.obstacles(), None)):
            self._unfuse(group, obstacle)
        return not group.unfused_because

    def _unfuse(self, group: Group, reason: str) -> None:
        """This is permanent, so that a hook that comes and goes can't change the numerics to and fro."""
        if not group.unfused_because:
            group.unfused_because = reason
            group.kernel.retire()
            if reason not in self._said:
                self._said.add(reason)
                warn(f"{group.fusion} runs unfused, and so slower, in blocks where {reason}.", id="unfused")


def _ends(group: Group, region: nn.Module) -> bool:
    feed_forward = group.fusion.feed_forward
    if feed_forward is None or group.unfused_because or not group.kernel.can_recompute_itself:
        return False
    return region is group.parent or (region is group.block and feed_forward.ends_block)


def _only(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one argument of a call like the one that was matched, or else None."""
    first, *others = *args, *kwargs.values()
    return None if others else first


def _original(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = computed((args, kwargs))
    return type(module).forward(module, *args, **kwargs)


def _as_forward(run: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(module, *args, **kwargs)

    return torch.compiler.disable(forward)


def _when_deferred(run: Callable[..., Any]) -> Callable[..., Any]:
    """Given a plain tensor, as when FP8 is off, the module stays open to the compiler."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Deferred) for value in (*args, *kwargs.values())):
            return run(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    return forward
