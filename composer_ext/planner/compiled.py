"""A torch.compile backend for tracing: it saves for backward what the real one would, and generates no code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from composer_ext.planner import internals
from composer_ext.planner.recorder import Recorder

aten = torch.ops.aten

_CASTS = (torch.ops.prims.convert_element_type, aten.clone)
_CONSUMERS = (aten.sum, aten.mean, aten.var_mean, aten.amax, aten.max, aten.cat)


def tracing_backend(name: Any, recorder: Recorder) -> Callable[[GraphModule, Sequence[Any]], Any]:
    """Stands in for the backend `name`, in a model whose tensors are already fake."""

    def run_fused(graph: GraphModule, _: Any) -> Any:
        def run(arguments: list[Any]) -> Any:
            return _Fusing(graph, recorder).boxed_run(arguments)

        return internals.boxed(run)

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        compiler = internals.partition_as_inductor(run_fused) if name == "inductor" else internals.find_backend(name)
        return compiler(graph, internals.for_compiler(inputs))

    return backend


class _Fusing(Interpreter):
    """Inductor writes an elementwise result to memory only if something that it can't fuse reads it."""

    def __init__(self, graph: GraphModule, recorder: Recorder) -> None:
        super().__init__(graph)
        self.recorder = recorder

    def run_node(self, node: Node) -> Any:
        self.recorder.fused = _elementwise(node) and _read_only_by_fusable(node)
        try:
            return super().run_node(node)
        finally:
            self.recorder.fused = False


def _elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or _operation(node) in _CASTS


def _read_only_by_fusable(node: Node) -> bool:
    return all(
        _read_only_by_fusable(user)
        if getattr(user.target, "is_view", False)
        else _elementwise(user) or _operation(user) in _CONSUMERS
        for user in node.users
    )


def _operation(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
