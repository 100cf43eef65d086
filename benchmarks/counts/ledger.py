"""Record the kernels that a GPU would launch, and run none of them.

Tensors are real CPU tensors whose pages are never touched, so they cost no memory, and autograd, Dynamo and
Transformer Engine treat them as they treat any other. Only their shapes, strides and types mean anything.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# For each matmul, the position of its left operand. The right one follows it.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten._scaled_mm: 0, aten.addmm: 1, aten.baddbmm: 1}
ATTENTION = {
    *(aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_backward),
    *(aten._scaled_dot_product_cudnn_attention, aten._scaled_dot_product_cudnn_attention_backward),
}
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten._local_scalar_dense),
}
# These take only a shape from their first argument, or overwrite it.
_FIRST_IS_NOT_READ = {
    *(aten.copy_, aten.fill_, aten.zero_, aten.scatter_, aten.index_put_),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full),
}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass
class Kernel:
    name: str
    kind: Literal["matmul", "attention", "other"] = "other"
    moved: int = 0
    """Bytes read and written, for the kind `other`."""
    flops: int = 0
    dtype: str = ""
    """A matmul's operands: fp8, bf16 or fp32."""


@dataclass
class Counts:
    kernels: list[Kernel] = field(default_factory=list)
    casts: int = 0

    @property
    def moved(self) -> int:
        return sum(kernel.moved for kernel in self.kernels)

    @property
    def flops(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for kernel in self.kernels:
            totals[kernel.dtype] += kernel.flops
        return +totals


def size(tensors: Any) -> int:
    """Bytes in the tensors. A broadcast value is read once."""
    return sum(
        tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _tensors(tensors)
        if tensor.numel()
    )


def dtype_name(dtype: torch.dtype) -> str:
    return {1: "fp8", 2: "bf16", 4: "fp32"}[dtype.itemsize]


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.is_paused = False
        self._in_compiled_graph = False

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Under any other mode, torch 2.7's Dynamo runs a function eagerly instead of compiling it."""
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """The same, for later releases."""
        return True

    def launch(self, name: str, reads: Any = (), writes: Any = ()) -> None:
        self.counts.kernels.append(Kernel(name, moved=size(reads) + size(writes)))

    def matmul(self, name: str, result: Iterable[int], contraction: int, dtype: torch.dtype) -> None:
        flops = 2 * math.prod(result) * contraction
        self.counts.kernels.append(Kernel(name, "matmul", flops=flops, dtype=dtype_name(dtype)))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, torch really computes."""
        self.is_paused = True
        try:
            with _disable_current_modes():
                yield
        finally:
            self.is_paused = False

    @contextmanager
    def in_compiled_graph(self, inside: bool = True) -> Iterator[None]:
        """Inductor's scheduler accounts for torch's operations here, other than matmuls and attention."""
        before, self._in_compiled_graph = self._in_compiled_graph, inside
        try:
            yield
        finally:
            self._in_compiled_graph = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # The subclass turns this into operations on plain tensors, which come back here.
        if func.namespace not in ("aten", "prims", "profiler"):
            with self, self.in_compiled_graph(False):  # A custom operation: count what it does.
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        inputs = _tensors((args, kwargs))
        if _launches_nothing(func, inputs, kwargs):
            return func(*args, **kwargs)
        result = _without_computing(func, args, kwargs)
        if func.overloadpacket is aten._scaled_dot_product_cudnn_attention:
            result = (torch.empty_like(args[0]), *result[1:])  # The kernel's layout, which torch 2.7's meta lacks.
        self._record(func.overloadpacket, args, inputs, result)
        return result

    def _record(self, operation: Any, args: Any, inputs: list[Tensor], result: Any) -> None:
        name, outputs = operation.__name__, _tensors(result)
        if operation in MATMULS:
            left = args[MATMULS[operation]]
            self.matmul(name, result.shape, left.shape[-1], left.dtype)
        elif operation in ATTENTION:
            self.counts.kernels.append(Kernel(name, "attention"))
        elif "scaled_dot_product" in name or "scaled_mm" in name:
            raise NotImplementedError(f"The ledger does not know {name}")
        else:
            if inputs and outputs and inputs[0].dtype not in _FP8 and outputs[0].dtype in _FP8:
                self.counts.casts += 1
            if self._in_compiled_graph or not any(output.numel() for output in outputs):
                return
            self.launch(name, inputs[1:] if operation in _FIRST_IS_NOT_READ else inputs, outputs)
            if operation is aten.native_layer_norm_backward:
                self.launch(f"{name}: weight and bias", args[:2])  # CUDA's second kernel reads both again.


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _launches_nothing(func: Any, inputs: list[Tensor], kwargs: dict[str, Any]) -> bool:
    on_meta = any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return on_meta or is_view or func.overloadpacket in _NO_KERNEL or func.namespace == "profiler"


def _without_computing(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Results of the right shapes. Integers and masks get their values too, since models branch on them."""
    numbers = [tensor for tensor in _tensors((args, kwargs)) if tensor.is_floating_point()]
    if not numbers and size(args) < 2**20 and not kwargs.get("dtype", torch.int64).is_floating_point:
        return func(*args, **kwargs)
    originals = {}

    def on_meta(tensor: Tensor) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = tensor
        return twin

    def on_cpu(twin: Tensor) -> Tensor:
        if id(twin) in originals:  # The operation works in place.
            return originals[id(twin)]
        return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype)

    meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        meta_kwargs["device"] = torch.device("meta")
    return tree_map_only(Tensor, on_cpu, func(*meta_args, **meta_kwargs))


# Stand-in kernels and compiled graphs are called from deep inside libraries, and report here.
LEDGER = Ledger()
