"""Count a compiled graph as inductor would run it on an H100, and generate no code.

Dynamo, AOTAutograd and the partitioner run as ever. Each resulting graph goes through inductor's passes and,
on a fake CUDA device, its lowering and scheduler. Every node that the scheduler ends with is one launch.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.guards import CheckFunctionManager
from torch._functorch import partitioners
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import StarDep
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.counts.ledger import ATTENTION, LEDGER, MATMULS, Kernel

_CUDA = torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)


@contextmanager
def counting_compiler() -> Iterator[None]:
    """Inside, `torch.compile` gives functions that record their kernels in the ledger."""
    torch._dynamo.reset()
    with (
        mock.patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_compile)),
        mock.patch.object(DeviceProperties, "create", lambda device: _H100),
        mock.patch.object(scheduler, "has_triton", lambda: True),
        mock.patch.object(post_grad, "is_gpu", lambda device: True),
        # Attention counts as random, and saving CUDA's generator for its recompute needs a driver. It launches nothing.
        mock.patch.object(partitioners, "has_recomputable_rng_ops", lambda graph: False),
        mock.patch.object(CheckFunctionManager, "__init__", _under_the_ledger(CheckFunctionManager.__init__)),
        config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def _under_the_ledger(make_guards: Callable[..., None]) -> Callable[..., None]:
    """Guards check the dispatch keys, and Dynamo makes them with every mode off. They would fail at each call."""

    def make(*args: Any, **kwargs: Any) -> None:
        include, keys = torch._C._IncludeDispatchKeyGuard, torch.DispatchKey
        with include(keys.Python), include(keys.PythonTLSSnapshot):
            make_guards(*args, **kwargs)

    return make


def _compile(graph: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[[list[Any]], Any]:
    with _disable_current_modes():
        kernels = _schedule(graph, inputs, is_backward=settings.get("is_backward", False))

    def run(arguments: list[Any]) -> Any:
        LEDGER.counts.kernels += kernels
        with LEDGER.in_compiled_graph():
            return graph(*arguments)

    run._boxed_call = True
    return run


def _schedule(graph: fx.GraphModule, inputs: Sequence[Any], is_backward: bool) -> list[Kernel]:
    mode = detect_fake_mode([node.meta.get("val") for node in graph.graph.nodes])
    graph = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    compile_fx.view_to_reshape(graph)
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        # These passes call methods of tensors, which for CUDA ones need a driver. So the move comes after them.
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        for node in graph.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _device_on_cuda)
        with mode:
            inputs = [_tensor_on_cuda(value) if isinstance(value, Tensor) else value for value in inputs]
        compile_fx.fake_tensor_prop(graph, inputs)
        lowering = GraphLowering(graph, inputs, mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering):
            lowering.run(*inputs)
            nodes = scheduler.Scheduler(lowering.operations).nodes
            return [Kernel(_name(node), moved=_moved(node)) for node in nodes if _is_counted_here(node)]


def _device_on_cuda(value: Any) -> Any:
    return _CUDA if isinstance(value, torch.device) else value


def _tensor_on_cuda(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CUDA)


def _is_counted_here(node: scheduler.BaseSchedulerNode) -> bool:
    """The ledger itself sees matmuls, attention and the insides of custom operations."""
    if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return False
    if not node.is_extern():
        return True
    operation = node.node.op_overload
    if operation is None or operation.namespace != "aten":
        return False
    return not (operation.is_view or operation.overloadpacket in MATMULS.keys() | ATTENTION)


def _moved(node: scheduler.BaseSchedulerNode) -> int:
    """Each buffer counts once, as far as it is touched. One that lives and dies inside the kernel does not."""
    if node.is_extern():
        return node.get_read_write_buffers_sizes()
    parts = node.get_nodes()
    written = {buffer.get_name(): buffer for part in parts for buffer in part.get_outputs()}
    escaping = {name for name, buffer in written.items() if any(user.node not in parts for user in buffer.users)}
    touched: Counter[str] = Counter()
    for access in {access for part in parts for access in part.read_writes.reads if access.name not in written}:
        touched[access.name] += access.numbytes_hint()
    for access in {access for part in parts for access in part.read_writes.writes if access.name in escaping}:
        touched[access.name] += access.numbytes_hint()
    return sum(min(count, StarDep(name).numbytes_hint()) for name, count in touched.items())


def _name(node: scheduler.BaseSchedulerNode) -> str:
    origins = (origin for part in node.get_nodes() for origin in part.node.get_origins())
    sources = {origin.meta["original_aten"] for origin in origins if origin.meta.get("original_aten")}
    return "inductor: " + " ".join(sorted({source.__name__.split(".")[0] for source in sources}))
