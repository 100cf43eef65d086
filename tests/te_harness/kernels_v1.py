"""What TE 1.x's layers need of its extension, which had another interface."""

import torch

from tests.te_harness import CALLS, elementwise
from tests.te_harness.extension import DTYPES, kernel, tex
from tests.te_harness.kernels import count_fp8_gemm, generic_gemm, to_fp8

tex.FP8TensorMeta = type("FP8TensorMeta", (), {})
tex._num_cublas_streams = 4


def _cast(x, scale, amax, scale_inv, dtype, scale_offset=0, amax_offset=0, scale_inv_offset=0):
    def element(tensor, offset):  # As the kernel finds it: the tensor's pointer plus an offset.
        return tensor.data.as_strided((), (), tensor.storage_offset() + offset)

    scale, amax = element(scale, scale_offset), element(amax, amax_offset)
    CALLS["cast"] += 1
    CALLS["weight_cast"] += amax.storage_offset() in (tex.FP8FwdTensors.GEMM1_WEIGHT, tex.FP8FwdTensors.GEMM2_WEIGHT)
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
    assert not _is_fp8(out_dtype)
    if _is_fp8(a[3]):
        count_fp8_gemm(a[0].shape[1] if trans_a else a[0].shape[0])
    operands = _operand(*a), trans_a, _operand(*b), trans_b
    given_bias = bias if bias.numel() else None
    bias_grad = generic_gemm(
        *operands, out, None, out_dtype, given_bias, None, gelu_in.numel() > 0, gelu_in, grad, *rest
    )[1]
    if bias_grad is not None:
        bias.data.copy_(bias_grad)


@kernel
def fused_cast_transpose_bgrad_dgelu(grad, x, *scales, **offsets):
    return fused_cast_transpose_bgrad(elementwise.activate_backward("gelu", grad, x).to(x.dtype), *scales, **offsets)


def _add(name, function):
    function.__name__ = name
    kernel(function)


def _add_norm(name):
    """RMSNorm's kernels lack the bias among their arguments, and the mean among their results."""

    def compute(x, weight, *rest):
        bias, *rest = rest if name == "layernorm" else (None, *rest)
        # Its last argument is always `zero_centered`, and epsilon is the only float.
        eps = next(value for value in rest if isinstance(value, float))
        y, *statistics = elementwise.norm(x, weight, bias, eps, rest[-1])
        return y.to(x.dtype), [value for value in statistics if value is not None], rest

    def plain(*arguments):
        y, statistics, (out, *_) = compute(*arguments)
        out.data.copy_(y)
        return out, *statistics

    def fp8(*arguments, **offsets):
        y, statistics, (_, scale, out, amax, scale_inv, dtype, *_) = compute(*arguments)
        out.data.copy_(_cast(y, scale, amax, scale_inv, dtype, **offsets))
        return out, *statistics

    def fp8_without_gradients(*arguments):
        y, _, (_, scale, amax, scale_inv, index, dtype, *_) = compute(*arguments)
        return _cast(y, scale, amax, scale_inv, dtype, index, index, index)

    _add(f"{name}_fwd_noalloc", plain)
    _add(f"{name}_fwd_fp8_noalloc", fp8)
    _add(f"{name}_fwd_fp8_inf_ts", fp8_without_gradients)
    _add(f"{name}_fwd_inf_ts", lambda *arguments: compute(*arguments)[0])


def _add_activation(name):
    def forward(x, scale, amax, scale_inv, index, dtype):
        y = elementwise.activate(name, x).to(x.dtype)
        return _cast(y, scale, amax, scale_inv, dtype, index, index, index) if _is_fp8(dtype) else y

    _add(f"{name}_ts", forward)
    _add(f"d{name}", lambda grad, x, dtype: elementwise.activate_backward(name, grad, x).to(x.dtype))


for _name in ("layernorm", "rmsnorm"):
    _add_norm(_name)
for _name in elementwise.ACTIVATIONS:
    _add_activation(_name)
