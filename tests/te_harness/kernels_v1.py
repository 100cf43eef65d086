"""What TE 1.x's `Linear` needs of its extension, which had another interface."""

import torch

from tests.te_harness import CALLS
from tests.te_harness.extension import DTYPES, kernel, tex
from tests.te_harness.kernels import count_fp8_gemm, generic_gemm, to_fp8

tex.FP8TensorMeta = type("FP8TensorMeta", (), {})
tex._num_cublas_streams = 4


def _cast(x, scale, amax, scale_inv, dtype, scale_offset=0, amax_offset=0, scale_inv_offset=0):
    def element(tensor, offset):  # As the kernel finds it: the tensor's pointer plus an offset.
        return tensor.data.as_strided((), (), tensor.storage_offset() + offset)

    scale, amax = element(scale, scale_offset), element(amax, amax_offset)
    CALLS["weight_cast"] += amax.storage_offset() == tex.FP8FwdTensors.GEMM1_WEIGHT
    amax.copy_(torch.fmax(amax, x.abs().max().float()))
    element(scale_inv, scale_inv_offset).copy_(1 / scale)
    return to_fp8(x, scale, dtype)


@kernel
def cast_to_fp8_ts(x, scale, amax, scale_inv, index, dtype):
    return _cast(x, scale, amax, scale_inv, dtype, index, index, index)


@kernel
def cast_to_fp8_noalloc_ts(x, scale, out, amax, scale_inv, index, dtype):
    return out.data.copy_(_cast(x, scale, amax, scale_inv, dtype, index, index, index).view(out.shape))


@kernel
def cast_from_fp8_ts(x, scale_inv, index, in_dtype, out_dtype):
    return (x.view(DTYPES[int(in_dtype)]).float() * scale_inv.view(-1)[index]).to(DTYPES[int(out_dtype)])


@kernel
def fused_cast_transpose_noop(x, noop, scale, amax, scale_inv, out, out_transposed, dtype, **offsets):
    if not (noop.numel() and noop.item() == 1):
        out_transposed.data.copy_(out.data.copy_(_cast(x, scale, amax, scale_inv, dtype, **offsets)).T)


@kernel
def fused_cast_transpose_bgrad(x, scale, amax, scale_inv, dtype, **offsets):
    cast = _cast(x, scale, amax, scale_inv, dtype, **offsets)
    return x.float().sum(0).to(x.dtype), cast, cast.T.contiguous()


@kernel
def fp8_transpose_noalloc(x, out, dtype):
    out.data.copy_(x.T)


def _operand(x, scale_inv, index, dtype):
    return cast_from_fp8_ts(x, scale_inv, int(index), dtype, tex.DType.kFloat32) if _is_fp8(dtype) else x


def _is_fp8(dtype):
    return DTYPES[int(dtype)].itemsize == 1


@kernel
def te_gemm_ts(*arguments):
    (*a, trans_a), (*b, trans_b) = arguments[:5], arguments[5:10]
    out, _scale, out_dtype, _amax, bias, _bias_dtype, gelu_in, grad, *rest = arguments[10:]
    assert not gelu_in.numel() and not _is_fp8(out_dtype)
    if _is_fp8(a[3]):
        count_fp8_gemm(a[0].shape[1] if trans_a else a[0].shape[0])
    operands = _operand(*a), trans_a, _operand(*b), trans_b
    given_bias = bias if bias.numel() else None
    bias_grad = generic_gemm(*operands, out, None, out_dtype, given_bias, None, False, None, grad, *rest)[1]
    if bias_grad is not None:
        bias.data.copy_(bias_grad)
