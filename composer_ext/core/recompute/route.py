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

from composer_ext.compat.compiler import GraphBreak
from composer_ext.core.options import CheckpointOptions, Keep
from composer_ext.core.recompute.call import Arguments, Call, Checkpoint
from composer_ext.core.recompute.compiling import compile_apart, memory_budget, never_eager
from composer_ext.core.recompute.keep import Keeper, traced_contexts
from composer_ext.core.recompute.other_libraries import find_cache, withhold
from composer_ext.core.recompute.reentrant import History, run_reentrant
from composer_ext.core.recompute.regions import Region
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
    # While set, compiled blocks run eagerly so that hooks on their layers fire.
    observed: bool = False
    # For each routed module, the `forward` that the instance itself had, if any.
    originals: dict[nn.Module, Callable[..., Any] | None] = field(default_factory=dict)
    histories: WeakKeyDictionary[nn.Module, History] = field(default_factory=WeakKeyDictionary)

    def route(self, model: nn.Module, blocks: Sequence[nn.Module], regions: Sequence[Region]) -> None:
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        routes: dict[Any, Route] = {}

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
    """The way through for all modules of one kind, which therefore share their compiled graphs."""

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
            {"context_fn": traced_contexts(keep, self._note_kept)} if keep and self._keeps else {}
        )
        traceable = router.traceable and not router.options.reentrant
        call = torch.compiler.disable(self._call)

        def traced(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            run = lambda args, kwargs: forward(module, *args, **kwargs)  # noqa: E731
            return torch_checkpoint(run, args, kwargs, use_reentrant=False, **contexts)

        def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and not torch.is_grad_enabled():
                return forward(module, *args, **kwargs)
            if torch.compiler.is_compiling() and traceable and part != "block":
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
        args, kwargs = arguments = arguments if cache is None else withhold(cache, module, arguments)
        if self._compiled is None:
            return self._checkpointed(module, self._forward, arguments)
        if self._router.observed:
            # Eager blocks keep more than compiled ones, so for this once they are checkpointed too.
            if self._has_inner_regions:
                return self._forward(module, *args, **kwargs)
            return self._checkpointed(module, self._forward, arguments)
        if self._keep is None:
            share = None if self._has_inner_regions else self._router.options.activation_memory_budget
            with self._offloading(module) if self._has_inner_regions else nullcontext(), memory_budget(share):
                return self._compiled(module, *args, **kwargs)
        if self._compiled_with_checkpoint is not None:
            try:
                with self._offloading(module):
                    result = self._compiled_with_checkpoint(module, *args, **kwargs)
                self._report_nothing_kept(module)
                return result
            except GraphBreak as error:
                self._compile_inside_instead(module, error)
        return self._checkpointed(module, self._compiled, arguments)

    def _checkpointed(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        router, options = self._router, self._router.options
        compiled = forward is not self._forward
        if compiled and self._keeps:
            raise ComposerExtError(
                f"`keep: {self._keep}` can't be applied inside a compiled {type(module).__name__}.",
                "The block does not compile into one graph, as when FSDP units lie inside it.",
                "Set `checkpoint.keep: nothing`, or `compile: false`.",
                id="keep-with-graph-break",
            )
        keeper = Keeper(self._keep) if self._keep and self._keeps else None
        call = Call(module, forward, arguments, keeper, options.offload)
        if not any(tensor.requires_grad for tensor in (*call.inputs, *module.parameters())):
            return forward(module, *arguments[0], **arguments[1])  # Frozen so far: autograd saves nothing.
        if options.reentrant:
            history = router.histories.setdefault(module, History())
            # Without a graph, the compiler and attention pick other kernels than the recompute will.
            result = run_reentrant(call, router.checkpoint, history, always_graph=compiled or self._keeps)
        else:
            result = call.run(router.checkpoint)
        if keeper and keeper.entries:
            self._note_kept()
        self._report_nothing_kept(module)
        return result

    def _offloading(self, module: nn.Module) -> Any:
        if not self._router.options.offload:
            return nullcontext()
        weights = {id(tensor.untyped_storage()): tensor for tensor in (*module.parameters(), *module.buffers())}
        return offloading(lambda tensor: id(tensor.untyped_storage()) not in weights)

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
