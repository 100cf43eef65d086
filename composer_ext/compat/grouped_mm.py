"""torch's grouped matmuls, which are private, and exist only on some GPUs and in some releases.

Each is wrapped in an operation of ours, which every release can trace, and which picks the kernel as it runs. Both
sum over the last axis of both operands, and `ends` says where each group ends:

    (rows, K) and (experts, N, K) give (rows, N), with the groups along the rows;
    (N, rows) and (K, rows) give (experts, N, K), with the groups along the axis that is summed over.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

# The kernels set up their groups with one CUDA thread each, in one block.
_MOST_GROUPS = 1023
_HOPPER, _BLACKWELL = 9, 10
# The first release of torch with a bf16 kernel, by generation. Elsewhere it has none, or loops as we do.
_BF16_SINCE = {_HOPPER: (2, 8), _BLACKWELL: (2, 9)}


@torch.library.custom_op("composer_ext::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    since = _BF16_SINCE.get(_generation(left.device))
    fits = (
        left.dtype == torch.bfloat16 and len(ends) <= _MOST_GROUPS and right.shape[-1] % 8 == right.shape[-2] % 8 == 0
    )
    if since and torch.__version__ >= since and fits and len(left) % 8 == 0:  # type: ignore[operator]
        return bf16_kernel(left, right, ends)
    output = _empty_product(left, right, ends, left.dtype)
    return _in_a_loop(lambda _, a, b, out: torch.mm(left[a], right[b].T, out=out), right, ends, output)


@torch.library.custom_op("composer_ext::scaled_grouped_mm", mutates_args=())
def scaled_grouped_mm(left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, ends: Tensor) -> Tensor:
    """Of E4M3 operands, in bf16. The scales are one fp32 for each row, or MXFP8's bytes in the kernel's layout."""
    left, right = left.contiguous(), right.contiguous()
    if left_scales.dtype == torch.uint8 or has_rowwise_kernel(left.device, len(ends)):
        return fp8_kernel(left, right, left_scales, right_scales, ends)

    def multiply(group: int, a: Any, b: Any, out: Tensor) -> None:
        scales = (left_scales[a], right_scales[group]) if right.dim() == 3 else (left_scales, right_scales)
        operands = left[a].contiguous(), right[b].contiguous().T
        # On a CPU the kernel's scales must be tensors of their own.
        out.copy_(torch._scaled_mm(*operands, scales[0][:, None].clone(), scales[1][None].clone(), out_dtype=out.dtype))

    return _in_a_loop(multiply, right, ends, _empty_product(left, right, ends, torch.bfloat16))


@torch.library.custom_op("composer_ext::stack", mutates_args=())
def stack(matrices: list[Tensor], after: Tensor) -> Tensor:
    """`torch.stack`, of which the compiler would make one kernel for each matrix.

    It seems to need `after`, so that the compiler does not save the forward's copy to spare the backward its own.
    """
    return torch.stack(matrices)


def has_rowwise_kernel(device: torch.device, groups: int) -> bool:
    """torch lets Blackwell through to this kernel too, but has built it for Hopper alone."""
    return _generation(device) == _HOPPER and groups <= _MOST_GROUPS


def bf16_kernel(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(left, right.mT, ends)  # type: ignore[attr-defined,unused-ignore]


def fp8_kernel(left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, ends: Tensor) -> Tensor:
    """It takes a row-major and a column-major operand, with groups in multiples of 16."""
    scales = [left_scales.contiguous(), right_scales.contiguous()]
    is_mx = left_scales.dtype == torch.uint8
    if is_mx:
        scales = [it.view(torch.float8_e8m0fnu) for it in scales]
    elif right.dim() == 2:  # Here it wants each row's scale once for every group.
        scales = [it.repeat(len(ends)) for it in scales]
    # A weight's gradient sums over many tokens, which the fast accumulator would round too coarsely.
    fast = right.dim() == 3 and not is_mx
    return torch._scaled_grouped_mm(
        left, right.mT, scales[0], scales[1], ends, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def _in_a_loop(multiply: Callable[[int, Any, Any, Tensor], Any], right: Tensor, ends: Tensor, output: Tensor) -> Tensor:
    """`multiply` gets each group's number, its index in either operand, and its output. This waits for the device."""
    for group, bounds in enumerate(pairwise([0, *ends.tolist()])):
        rows = slice(*bounds)
        if right.dim() == 3:
            multiply(group, rows, group, output[rows])
        else:
            multiply(group, (..., rows), (..., rows), output[group])
    return output


def _empty_product(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (left.shape[0], right.shape[-2])
    return left.new_empty(shape if right.dim() == 3 else (ends.shape[0], *shape), dtype=dtype)


grouped_mm.register_fake(lambda left, right, ends: _empty_product(left, right, ends, left.dtype))
scaled_grouped_mm.register_fake(lambda left, right, _, __, ends: _empty_product(left, right, ends, torch.bfloat16))
stack.register_fake(lambda matrices, after: matrices[0].new_empty(len(matrices), *matrices[0].shape))


@register_flop_formula([torch.ops.composer_ext.grouped_mm, torch.ops.composer_ext.scaled_grouped_mm])
def _flops(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * left[0] * left[1] * right[-2]
