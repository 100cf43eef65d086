"""Route modules' `forward`, in place, through the checkpoint and the compiler.

With no wrapper module no parameter is renamed, and FSDP's hooks stay outside both.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from composer_ext.compat.collected_outputs import returning_collected
from composer_ext.compat.compiler import GraphBreak
from composer_ext.compat.other_checkpoints import shares_cache
from composer_ext.core.options import CheckpointOptions, Keep
from composer_ext.core.recompute.call import Arguments, Call, Checkpoint, History
from composer_ext.core.recompute.compiling import compile_apart, memory_budget, never_eager, skips_roundings
from composer_ext.core.recompute.gradient_hooks import keep_gradient_hooks
from composer_ext.core.recompute.guard import Comparison, Guard
from composer_ext.core.recompute.keep import Keeper, traced_contexts
from composer_ext.core.recompute.offload import Offloader
from composer_ext.core.recompute.other_libraries import find_cache, hand_back, withhold
from composer_ext.core.recompute.reentrant import run_reentrant
from composer_ext.core.recompute.regions import Region
from composer_ext.core.recompute.rehearsal import Obstacle, find_obstacle
from composer_ext.core.recompute.stash import offloading
from composer_ext.errors import ComposerExtError, warn


@dataclass
class Router:
    """What all of a model's routes share."""

    options: CheckpointOptions
    checkpoint: Checkpoint
    # Whether the compiler can trace the checkpoint, and so drop what the recompute does not need.
    traceable: bool
    compile_keywords: Mapping[str, Any] | None
    guard: Guard
    has_experts: bool = False
    # While set, compiled blocks run eagerly so that hooks on their layers fire.
    observed: bool = False
    # For each routed module, the `forward` that the instance itself had, if any.
    originals: dict[nn.Module, Callable[..., Any] | None] = field(default_factory=dict)
    histories: WeakKeyDictionary[nn.Module, History] = field(default_factory=WeakKeyDictionary)
    block_indices: dict[nn.Module, int] = field(default_factory=dict)
    # For each block, the guard's round in which it was last rehearsed.
    rehearsed: dict[nn.Module, int] = field(default_factory=dict)
    # Modules that a rehearsal has shown can't be compiled.
    eager: set[nn.Module] = field(default_factory=set)
    # Why the compiler may no longer trace checkpoints, if so.
    untraceable_because: str = ""
    # The regions whose kept tensors wait in host memory, and their blocks.
    offloaded: set[nn.Module] = field(default_factory=set)
    offloader: Offloader = field(default_factory=Offloader)
    shares_cache: bool = False
    keeps_attention: bool = False

    def route(self, model: nn.Module, blocks: Sequence[nn.Module], regions: Sequence[Region]) -> None:
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        routes: dict[Any, Route] = {}
        self.block_indices = {region.module: region.block_index for region in regions}
        self.offloaded = {
            it for region in regions if region.offload for it in (region.module, blocks[region.block_index])
        }
        self.shares_cache = shares_cache(model)
        self.keeps_attention = all(region.keep != "nothing" for region in regions if region.part != "ffn")

        def install(module: nn.Module, part: str, keep: Keep | None, inner: tuple[Any, ...] = ()) -> None:
            key = (unbound(module), part, keep, inner)
            if key not in routes:
                routes[key] = Route(self, key[0], part, keep, has_inner_regions=bool(inner))
            self.originals[module] = vars(module).get("forward")
            # A bound method, so that a deep copy of the model runs its own weights.
            vars(module)["forward"] = MethodType(routes[key].entry, module)
            self.histories[module] = History(any(uses[parameter] > 1 for parameter in module.parameters()))

        for region in regions:
            if region.module not in self.originals:
                install(region.module, region.part, region.keep)
        for index, block in enumerate(blocks):
            if self.compile_keywords is not None and block not in self.originals:
                inner = tuple((region.part, region.keep) for region in regions if region.block_index == index)
                install(block, "block", None, inner)

    def unroute(self) -> None:
        for module, original in self.originals.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original


class Route:
    """Runs all modules of one kind through the checkpoint and the compiler, so that they share compiled graphs."""

    def __init__(
        self, router: Router, forward: Callable[..., Any], part: str, keep: Keep | None, has_inner_regions: bool
    ) -> None:
        """`keep` is None for a block that is only compiled."""
        self._router, self._forward, self._part, self._keep = router, forward, part, keep
        self._has_inner_regions = has_inner_regions
        self._keeps = keep not in (None, "nothing")
        self._kept_something = False
        # Dynamo can't trace torch's default `context_fn` when it is passed by name.
        contexts: dict[str, Any] = (
            {"context_fn": traced_contexts(keep, self._note_kept)}
            if keep and (self._keeps or router.has_experts)
            else {}
        )
        traceable = router.traceable and not router.options.reentrant and router.compile_keywords is not None
        self._traces_inner_regions = traceable and has_inner_regions
        call = torch.compiler.disable(self._call)

        def traced(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            run = lambda args, kwargs: forward(module, *args, **kwargs)  # noqa: E731
            return torch_checkpoint(run, args, kwargs, use_reentrant=False, **contexts)

        def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and not torch.is_grad_enabled():
                return forward(module, *args, **kwargs)
            if torch.compiler.is_compiling() and traceable and part != "block" and not router.untraceable_because:
                return traced(module, *args, **kwargs)
            return call(module, (args, kwargs))

        entry.__name__ = "forward"  # By this name, a pickled module finds its class's own again.
        self.entry = entry
        self._compiled = self._compiled_with_checkpoint = None
        if (keywords := router.compile_keywords) is not None:
            # A recompute should meet the graph that its forward met, which a switch to dynamic shapes would replace.
            self._compiled = compile_apart(forward, {"dynamic": False, **keywords} if keep else keywords)
            if keep and not router.options.reentrant:
                self._compiled = never_eager(self._compiled)
            if keep and traceable and part == "block":
                # With a graph break inside a checkpoint, Dynamo would run the whole block eagerly and say nothing.
                self._compiled_with_checkpoint = compile_apart(traced, {**keywords, "fullgraph": True})

    def _call(self, module: nn.Module, arguments: Arguments) -> Any:
        cache = find_cache(module, arguments)
        if not torch.is_grad_enabled() or (cache is not None and not module.training):
            return self._forward(module, *arguments[0], **arguments[1])
        given = None if cache is None else withhold(cache, module, arguments, self._router.shares_cache)
        with self._router.offloader.forward() if module in self._router.offloaded else nullcontext():
            result = self._train(module, given or arguments)
        keep_gradient_hooks(module.parameters(), arguments, result)
        return result if given is None else hand_back(cache, self._forward, arguments, result)

    def _train(self, module: nn.Module, arguments: Arguments) -> Any:
        args, kwargs = arguments

        def call(forward: Callable[..., Any]) -> Any:
            return forward(module, *args, **kwargs)

        if self._compiled is None:
            return self._checkpointed(module, self._forward, arguments)
        router = self._router
        if router.guard.armed and not router.observed and (self._keep or self._has_inner_regions):
            self._rehearse(module, arguments)
        if router.observed or module in router.eager:
            # Eager blocks keep more than compiled ones, so they are checkpointed too.
            if self._has_inner_regions:
                return self._forward(module, *args, **kwargs)
            return self._checkpointed(module, self._forward, arguments)
        if self._keep is None:
            share = None if self._has_inner_regions else self._router.options.activation_memory_budget
            with self._offloading(module) if self._has_inner_regions else nullcontext(), memory_budget(share):
                return returning_collected(self._compiled, call)
        if self._compiled_with_checkpoint is not None and not self._router.untraceable_because:
            try:
                with self._offloading(module):
                    result = returning_collected(self._compiled_with_checkpoint, call)
                self._report_nothing_kept(module)
                return result
            except GraphBreak as error:
                self._compile_inside_instead(module, error)
        return self._checkpointed(module, self._compiled, arguments)

    def _checkpointed(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        if forward is not self._forward and self._keeps:
            raise ComposerExtError(
                f"`keep: {self._keep}` can't be applied inside a compiled {type(module).__name__}.",
                self._router.untraceable_because
                or "The block does not compile into one graph, as when FSDP units lie inside it.",
                "Set `checkpoint.keep: nothing`, or `compile: false`.",
                id="keep-with-graph-break",
            )
        return returning_collected(forward, lambda collecting: self._in_checkpoint(module, collecting, arguments))

    def _in_checkpoint(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        router, options = self._router, self._router.options
        keeper = Keeper(self._keep) if self._keep and self._keeps else None
        index = router.block_indices.get(module)
        comparison = Comparison(router.guard, index) if router.guard.armed and index is not None else None
        history = router.histories.setdefault(module, History())
        group = router.offloader.group
        call = Call(module, forward, arguments, history, keeper=keeper, comparison=comparison, offload=group)
        if not any(tensor.requires_grad for tensor in (*call.inputs, *call.snapshot.parameters)):
            return forward(module, *arguments[0], **arguments[1])  # Frozen so far: autograd saves nothing.
        result = run_reentrant(call, router.checkpoint) if options.reentrant else call.run(router.checkpoint)
        if keeper and keeper.entries:
            self._note_kept()
        self._report_nothing_kept(module)
        return result

    def _rehearse(self, module: nn.Module, arguments: Arguments) -> None:
        router = self._router
        if module in router.eager or router.rehearsed.get(module) == router.guard.round:
            return
        router.rehearsed[module] = router.guard.round
        traces = self._compiled_with_checkpoint is not None or self._traces_inner_regions
        traces = traces and not router.untraceable_because
        obstacle = None
        if traces or next(module.buffers(), None) is not None:
            obstacle = find_obstacle(module, self._forward, arguments, router.keeps_attention)
        if traces and not obstacle and skips_roundings(router.compile_keywords or {}, arguments):
            obstacle = Obstacle("runs in 16 bits on a CPU, where this torch would round a traced recompute otherwise")
        if obstacle and obstacle.needs_eager:
            router.eager.add(module)
            warn(
                f"{type(module).__name__} {obstacle.what}, so it is not compiled where it is checkpointed, and runs "
                "slower. To have it compiled, assign a new tensor in place of writing to the buffer.",
                id="checkpointed-eagerly",
            )
        elif obstacle and traces:
            router.untraceable_because = f"{type(module).__name__} {obstacle.what}."
            warn(
                f"{router.untraceable_because} So blocks are compiled inside their checkpoints, "
                "which recomputes a little more.",
                id="compiled-inside",
            )

    def _offloading(self, module: nn.Module) -> Any:
        if (group := self._router.offloader.group) is None:
            return nullcontext()
        weights = {id(tensor.untyped_storage()): tensor for tensor in (*module.parameters(), *module.buffers())}
        return offloading(group, lambda tensor: id(tensor.untyped_storage()) not in weights)

    def _compile_inside_instead(self, module: nn.Module, error: Exception) -> None:
        if (self._router.compile_keywords or {}).get("fullgraph"):
            raise error
        self._compiled_with_checkpoint = None
        warn(
            f"{type(module).__name__} does not compile into one graph ({str(error).strip().splitlines()[0]}). "
            "It is compiled in pieces inside its checkpoint, which recomputes a little more.",
            id="graph-break",
        )

    def _note_kept(self) -> None:
        self._kept_something = True

    def _report_nothing_kept(self, module: nn.Module) -> None:
        if self._keeps and not self._kept_something and self._part in ("block", "attn"):
            self._kept_something = True  # Once is enough.
            warn(
                f"`keep: {self._keep}` found nothing to keep in {type(module).__name__}, so all of it is recomputed. "
                "Only a fused attention kernel can be kept: flash-attn, or torch's SDPA (on a CPU, without dropout).",
                id="nothing-kept",
            )


def unbound(module: nn.Module, method: str = "forward") -> Callable[..., Any]:
    """The module's present method, as a function that takes the module first."""
    forward = getattr(module, method)
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__
    return partial(_call_bound, forward)


def _call_bound(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
