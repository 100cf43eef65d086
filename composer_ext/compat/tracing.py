"""The private names of torch that tracing needs. torch has no public way to run a model without its memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

aten = torch.ops.aten

FP8_MATMUL = aten._scaled_mm
READ_NUMBER = aten._local_scalar_dense
# The CPU's attention, and the CUDA operation whose leading arguments are the same.
CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def writes_in_place(operation: Any) -> bool:
    return operation._schema.is_mutable


def for_compiler(inputs: Sequence[Any]) -> list[Any]:
    """Inside a compile backend: its inputs, as fake tensors of the compiler's own mode instead of ours."""
    mode = detect_fake_mode()
    assert mode is not None
    return [mode.from_tensor(item, static_shapes=True) if isinstance(item, torch.Tensor) else item for item in inputs]


def boxed(function: Any) -> Any:
    """Says that `function` takes its arguments as one list, which it empties so that they can be freed early."""
    function._boxed_call = True
    return function


def partitioning(compiler: Callable[..., Any], decompose: bool) -> Callable[..., Any]:
    """A backend that hands `compiler` the forward and backward graphs that inductor would get."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    partition = partial(min_cut_rematerialization_partition, compiler="inductor")
    decompositions = select_decomp_table() if decompose else None
    return aot_autograd(fw_compiler=compiler, decompositions=decompositions, partition_fn=partition)
