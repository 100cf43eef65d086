"""The private names of torch that tracing needs. torch has no public way to run a model without its memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.flop_counter import flop_registry

__all__ = [
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "without_dispatch_modes",
]

aten = torch.ops.aten

# The operations are private, and a dispatch mode sees them in place of the public functions.
FP8_MATMUL = aten._scaled_mm
READ_NUMBER = aten._local_scalar_dense
# The CPU's attention, and the CUDA operation whose leading arguments are the same.
_CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


# What `Tensor.to` becomes in the graphs that inductor gets.
COMPILED_CAST = torch.ops.prims.convert_element_type


class CompilableMode(TorchDispatchMode):
    """A dispatch mode under which torch.compile still compiles. Under any other it silently runs eagerly."""

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True


def count_flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """By torch's table of formulas, which only FlopCounterMode is meant to read. 0 for what is no matrix product."""
    if operation is FP8_MATMUL:
        return 2 * args[0].numel() * args[1].shape[1]
    # Some releases have a formula for CUDA's attention only. None takes account of a causal mask.
    if (formula := flop_registry.get(_CPU_ATTENTION.get(operation, operation))) is None:
        return 0
    causal = operation in _CPU_ATTENTION and any(value is True for value in (*args, kwargs.get("is_causal")))
    return formula(*args, **kwargs, out_val=result) // (2 if causal else 1)


def call_without_rng_state(target: Any, args: Any, kwargs: Any) -> Any:
    """Run a graph's node. The wrappers that replay a random operation can't run under a dispatch mode."""
    if target is run_and_save_rng_state:
        return torch.empty(0), args[0](*args[1:], **kwargs)
    if target is run_with_rng_state:
        return args[1](*args[2:], **kwargs)
    return target(*args, **kwargs)


def as_operator(target: Any) -> OpOverload | None:
    """A graph node's target if it is one of torch's operators, and so has `tags`, `is_view` and `overloadpacket`."""
    return target if isinstance(target, OpOverload) else None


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
