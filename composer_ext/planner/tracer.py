"""Run the real `transform`, forward, backward and optimizer step on fake tensors."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from composer_ext.compat.tracing import FakeTensor, FakeTensorMode, tree_flatten, tree_map_only
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.options import Options
from composer_ext.core.transform import transform
from composer_ext.errors import ComposerExtError, first_line
from composer_ext.planner.compiled import tracing_backend
from composer_ext.planner.fakes import AsOnCuda, RealPositions, storageless_copy, untraceable
from composer_ext.planner.recorder import Recorder
from composer_ext.planner.timeline import ROOT, Mark, Timeline, between
from composer_ext.planner.workload import Workload


@dataclass(frozen=True)
class _Layout:
    """A tensor's description, which unlike the tensor keeps no storage alive."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)

    def make(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, requires_grad=self.requires_grad)


class Tracer:
    """One fake copy of the job's model, converted to FP8 once and checkpointed anew for each trace."""

    def __init__(self, job: Workload, options: Options) -> None:
        self._job = job
        fsdp2 = job.sharding is not None and job.sharding.fsdp2
        stand_in = options.fp8.abilities.planner_stand_in
        backend = resolve_name(stand_in)(options, fsdp2) if stand_in else load_backend(options)
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.model, _ = storageless_copy(job.model, (), self._mode, job.sharding.gather_dtype if job.sharding else None)
        with self._faked():
            self._applied = transform(self.model.train(), options, backend=backend)
            self._batch = tree_map_only(Tensor, lambda tensor: _Layout.of(tensor).make(), job.batch)
        self.blocks, self.layers = self._applied.blocks, self._applied.layers
        self.fused = self._applied.fusions.layers()
        self.caches_weights = backend.caches_weights(self.layers)
        self.carried = 0
        """Bytes of one microbatch's outputs, which Composer holds during the next one's forward."""
        self._arguments: dict[nn.Module, Any] = {}

    def whole(self, options: Options, units: Iterable[str], in_fp8: bool = True) -> Timeline:
        """One microbatch, with marks round the blocks and `units`."""

        as_fake = cache(lambda tensor: _Layout.of(tensor).make())

        def note_arguments(block: nn.Module, args: Any, kwargs: Any) -> Any:
            self._arguments[block] = tree_map_only(Tensor, _Layout.of, (args, kwargs))
            # Positions may be real up to here. Dynamo's guards on a real tensor would fail anew in every block.
            return tree_map_only(Tensor, lambda it: it if isinstance(it, FakeTensor) else as_fake(it), (args, kwargs))

        with self._recording(options, [*self.blocks, *units], ROOT) as (recorder, stack):
            stack.callback(setattr, self._applied.switch, "on", self._applied.switch.on)
            self._applied.switch.on &= in_fp8
            for block in self.blocks.values():
                stack.enter_context(block.register_forward_pre_hook(note_arguments, with_kwargs=True, prepend=True))
            recorder.mark("forward_start", ROOT)
            with self._autocast():
                outputs = self.model(self._batch)
                recorder.mark("forward_end", ROOT)
                loss = self.model.loss(outputs, self._batch)  # type: ignore[operator]
            recorder.mark("backward_start", ROOT)
            _backward(loss["total"] if isinstance(loss, dict) and "total" in loss else loss)
            recorder.mark("backward_end", ROOT)
        self.carried = tensor_bytes(tree_flatten(outputs)[0])
        return recorder.timeline

    def block(self, name: str, options: Options, units: Iterable[str]) -> tuple[Timeline, Timeline]:
        """One block's forward and backward, on the arguments that it got in the last whole trace."""
        block = self.blocks[name]
        with self._recording(options, [name, *units], name) as (recorder, _):
            args, kwargs = tree_map_only(_Layout, _Layout.make, self._arguments[block])
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # A leaf would outlive its use.
            with self._autocast():
                outputs = block(*args, **kwargs)
            # The hidden states are the caller's until here. Masks and positions are all blocks' to the end.
            shared = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)][1:]
            del args, kwargs
            recorder.mark("forward_end", ROOT)
            # Doubling gives the backward a gradient that is a whole tensor of its own.
            loss = [(leaf * 2).sum() for leaf in tree_flatten(outputs)[0] if getattr(leaf, "requires_grad", False)]
            del outputs
            _backward(loss)
            recorder.mark("backward_end", ROOT)
            del shared
        timeline = recorder.timeline
        return (
            between(timeline, Mark("forward_start", name), Mark("forward_end", ROOT))[:-1],
            between(timeline, Mark("backward_start", name), Mark("backward_end", name)),
        )

    def optimizer_step(self) -> tuple[int, int, float]:
        """Before sharding: the bytes of the optimizers' state, the most that a step adds, and its seconds."""
        # Only the weights: copying the modules of thousands of experts takes seconds.
        originals = nn.ParameterList(self._job.model.parameters())
        weights, optimizers = storageless_copy(originals, self._job.optimizers, self._mode)
        with self._faked():
            for parameter in weights.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            with Recorder(self._job.hardware) as recorder:
                for optimizer in optimizers:
                    for group in optimizer.param_groups:
                        if self._job.hardware.cuda and group.get("foreach", False) is None and not group.get("fused"):
                            group["foreach"] = True  # torch's default on CUDA, which copies a whole moment.
                    optimizer.step()
                work = recorder.flush()
        return sum(work.net), sum(work.peak) - sum(work.net), work.seconds

    @contextmanager
    def _faked(self) -> Iterator[None]:
        # The run itself gives the warnings, and must draw the same random numbers with and without a budget.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), self._mode:
            try:
                yield
            except ComposerExtError:
                raise
            except Exception as error:
                cause = first_line(error)
                raise untraceable(f"It does not run on tensors that have shapes but no values. {cause}") from error

    @contextmanager
    def _recording(self, options: Options, modules: Iterable[str], scope: str) -> Iterator[tuple[Recorder, ExitStack]]:
        named = self.model.named_parameters() if scope == ROOT else self.blocks[scope].named_parameters(scope)
        parameters = dict(named)
        recorder = Recorder(self._job.hardware, parameters.values(), [*self.blocks][-1])
        with ExitStack() as stack:
            if (keywords := options.compile_keywords) is not None:
                name = keywords.get("backend", "inductor")
                stand_in = {"backend": tracing_backend(name, recorder, self._job.hardware.cuda), "dynamic": False}
                options = options.updated({"compile": False if name == "eager" else stand_in})
                stack.callback(torch.compiler.reset)  # Graphs for fake tensors would use up the run's allowance.
            self._applied.reroute(options)
            for name in dict.fromkeys(modules):
                for hook in recorder.watch(self.model.get_submodule(name), name):
                    stack.enter_context(hook)
            for name, parameter in parameters.items():
                if parameter.requires_grad:
                    stack.enter_context(recorder.watch_gradient(parameter, name))
            with self._faked(), torch.enable_grad(), recorder:
                stack.enter_context(self._function_modes(compiled=keywords is not None))
                yield recorder, stack

    @contextmanager
    def _function_modes(self, compiled: bool) -> Iterator[None]:
        """A function mode would break a compiled block's graph, so there all are left off from the first block on."""
        with ExitStack() as throughout, ExitStack() as before_blocks:
            if self._job.hardware.cuda:
                (before_blocks if compiled else throughout).enter_context(AsOnCuda())
            before_blocks.enter_context(RealPositions())
            for block in self.blocks.values():
                throughout.enter_context(block.register_forward_pre_hook(lambda *_: before_blocks.close()))
            yield

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._job.autocast, cache_enabled=False)


def tensor_bytes(values: Iterable[Any]) -> int:
    storages = {value.untyped_storage() for value in values if isinstance(value, Tensor)}
    return sum(storage.nbytes() for storage in storages)


def _backward(loss: Any) -> None:
    if losses := [leaf.mean() for leaf in tree_flatten(loss)[0] if leaf.requires_grad]:
        # From edges: given tensors, backward would leave AsOnCuda, which a recompute needs.
        torch.autograd.backward([get_gradient_edge(loss) for loss in losses], list(map(torch.ones_like, losses)))
