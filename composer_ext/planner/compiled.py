"""A torch.compile backend for tracing: it saves for backward what the real one would, and generates no code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from composer_ext.compat import tracing
from composer_ext.planner.fakes import AS_ON_CUDA
from composer_ext.planner.recorder import Recorder

aten = torch.ops.aten

_CASTS = (tracing.COMPILED_CAST, aten.clone)
_CONSUMERS = (aten.sum, aten.mean, aten.var_mean, aten.amax, aten.max, aten.cat)


def tracing_backend(name: Any, recorder: Recorder, cuda: bool) -> Callable[[GraphModule, Sequence[Any]], Any]:
    """Stands in for the backend `name`, in a model whose tensors are already fake."""

    def compiler(graph: GraphModule, _: Any) -> Any:
        return tracing.boxed(lambda arguments: _Runner(graph, recorder, name == "inductor").boxed_run(arguments))

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        for inner in graph.modules():
            if cuda and isinstance(inner, GraphModule):
                for node in inner.graph.nodes:
                    node.target = AS_ON_CUDA.get(node.target, node.target)
                inner.recompile()
        partitioned = tracing.partitioning(compiler, decompose=name in ("inductor", "aot_eager_decomp_partition"))
        return partitioned(graph, tracing.for_compiler(inputs))

    return backend


class _Runner(Interpreter):
    def __init__(self, graph: GraphModule, recorder: Recorder, fuses: bool) -> None:
        super().__init__(graph)
        self.recorder, self.fuses = recorder, fuses

    def run_node(self, node: Node) -> Any:
        # Inductor writes an elementwise result to memory only if something that it can't fuse reads it.
        self.recorder.fused = self.fuses and _elementwise(node) and _read_only_by_fusable(node)
        try:
            return super().run_node(node)
        finally:
            self.recorder.fused = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return tracing.call_without_rng_state(target, args, kwargs)


def _elementwise(node: Node) -> bool:
    operator = tracing.as_operator(node.target)
    return operator is not None and (torch.Tag.pointwise in operator.tags or operator.overloadpacket in _CASTS)


def _read_only_by_fusable(node: Node) -> bool:
    return all(map(_fuses_its_input, node.users))


def _fuses_its_input(node: Node) -> bool:
    if (operator := tracing.as_operator(node.target)) is None:
        return False
    if operator.is_view:
        return _read_only_by_fusable(node)
    return _elementwise(node) or operator.overloadpacket in _CONSUMERS
