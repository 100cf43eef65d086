"""Casts, matmuls, norms, activations and scale updates, as TE 2.x calls them on a Hopper GPU."""

import torch

from tests.te_harness import CALLS, block_scaled, elementwise
from tests.te_harness.extension import DTYPES, kernel


def _allocated(x):
    """A GPU would fault on a tensor whose memory has been freed. The CPU might read on."""
    assert not x.numel() or x.untyped_storage().nbytes(), "a kernel's input has no memory"
    return x


def to_fp8(x, scale, dtype):
    """Saturating, as on the GPU: torch's own cast overflows to NaN."""
    fp8 = DTYPES[int(dtype)]
    top = torch.finfo(fp8).max
    return (_allocated(x).float() * scale).clamp(-top, top).to(fp8).view(torch.uint8)


def is_fp8(x):
    return hasattr(x, "_scale_inv") or block_scaled.is_block_scaled(x)


def to_float(x, columnwise=None):
    if not is_fp8(x):
        return _allocated(x).float()
    if block_scaled.is_block_scaled(x):
        return block_scaled.to_float(x, columnwise)
    has_transpose = x._transpose is not None and not x._transpose_invalid
    if columnwise is not None:
        # Hopper's FP8 matmul takes one layout only.
        assert has_transpose if columnwise else x._data is not None, "a matmul's operand lacks the layout it needs"
    data = x._transpose.movedim(0, -1) if has_transpose and (columnwise or x._data is None) else x._data
    return data.contiguous().view(DTYPES[int(x._fp8_dtype)]).float() * x._scale_inv


def count_fp8_gemm(contraction):
    CALLS["fp8_gemm"] += 1
    if contraction % 16:
        raise RuntimeError(f"cuBLAS needs an FP8 contraction dimension divisible by 16, got {contraction}")


@kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device=None, pin_memory=False):
    from transformer_engine.pytorch.tensor import float8_tensor

    if block_scaled.is_block_quantizer(quantizer):
        return block_scaled.create_empty(quantizer, shape, dtype)
    if not isinstance(quantizer, float8_tensor.Float8Quantizer | float8_tensor.Float8CurrentScalingQuantizer):
        raise NotImplementedError(f"The TE harness has no kernel for {type(quantizer).__name__}")
    transposed = (shape[-1], *shape[:-1])
    fields = {
        "data": torch.empty(tuple(shape), dtype=torch.uint8) if quantizer.rowwise_usage else None,
        "data_transpose": torch.empty(transposed, dtype=torch.uint8) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": torch.ones(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return float8_tensor.Float8TensorStorage(fake_dtype=dtype, **fields)
    return float8_tensor.Float8Tensor(shape=tuple(shape), dtype=dtype, **fields)


def _scale(x, quantizer):
    amax = x.abs().max().float()
    if type(quantizer).__name__ == "Float8Quantizer":  # Delayed: record the amax, and use the old scale.
        quantizer.amax.data.copy_(torch.fmax(quantizer.amax, amax))
        return quantizer.scale
    amax = amax.clamp(min=quantizer.amax_epsilon)
    if not (amax.isfinite() and amax > 0):
        return torch.ones(1)
    scale = (torch.tensor([torch.finfo(DTYPES[int(quantizer.dtype)]).max]) / amax).nan_to_num()
    return scale.log2().floor().exp2() if quantizer.force_pow_2_scales else scale


@kernel
def quantize(x, quantizer, output=None, noop=None):
    if quantizer is None:
        return x
    _allocated(x)
    result = create_empty_quantized_tensor(quantizer, x.shape, x.dtype) if output is None else output
    if noop is not None and noop.item() == 1:
        return result
    CALLS["cast"] += 1
    CALLS["weight_cast"] += isinstance(x, torch.nn.Parameter)
    if block_scaled.is_block_scaled(result):
        return block_scaled.fill(result, x)
    scale = _scale(x, quantizer)
    data = to_fp8(x, scale, quantizer.dtype)
    if result._data is not None:
        result._data.data.copy_(data)
    if result._transpose is not None:
        result._transpose.data.copy_(data.movedim(-1, 0).reshape(result._transpose.shape))
        result._transpose_invalid = False
    result._scale_inv.data.copy_((1 / scale).reshape(result._scale_inv.shape))
    return result


@kernel
def dequantize(x, dtype):
    return to_float(x).to(DTYPES[int(dtype)])


@kernel
def fp8_transpose(x, dtype, out=None):
    transposed = x.movedim(-1, 0).contiguous()
    return transposed if out is None else out.data.copy_(transposed.view(out.shape))


@kernel
def bgrad_quantize(x, quantizer):
    return x.float().flatten(0, -2).sum(0).to(x.dtype), quantize(x, quantizer)


@kernel
def generic_gemm(
    A, trans_a, B, trans_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_in, grad, *rest, **more
):
    _workspace, _workspace_size, accumulate, _split_accumulator = rest
    assert more.get("comm_overlap") is None and more.get("alpha", 1.0) == 1.0
    a, b = to_float(A, not trans_a).flatten(0, -2), to_float(B, trans_b)
    if is_fp8(A):
        count_fp8_gemm(a.shape[1] if trans_a else a.shape[0])
    product = (b.flatten(0, -2).T if trans_b else b) @ (a.T if trans_a else a)
    dtype = DTYPES[int(out_dtype)] if out_dtype is not None else out.dtype if out is not None else A.dtype
    bias_grad = b.flatten(0, -2).sum(0).to(dtype) if grad and bias is not None else None
    if bias is not None and not grad:
        product = product + bias.float()
    if gelu and grad:
        product = elementwise.activate_backward("gelu", product, gelu_in)
    elif gelu:
        gelu_in = product.to(dtype) if gelu_in is None else gelu_in.data.copy_(product)
        product = elementwise.activate("gelu", gelu_in)
    if out is None:
        return quantize(product.to(dtype), quantizer), bias_grad, gelu_in, None
    out.data.copy_(product.view(out.shape) + out if accumulate else product.view(out.shape))
    return out, bias_grad, gelu_in, None


@kernel
def fused_amax_and_scale_update_after_reduction(reduced, histories, scales, *rest):
    """The delayed recipe's update. As in TE's kernel, a column whose amax is 0 is not rolled."""
    *inverses, algorithm, dtype, margin = rest  # Only TE 1.x passes the inverses.
    top = torch.tensor(torch.finfo(DTYPES[int(dtype)]).max * 2.0**-margin)
    amaxes = reduced.split([scale.numel() for scale in scales])
    for index, (history, scale, amax) in enumerate(zip(histories, scales, amaxes, strict=True)):
        latest = torch.where(amax != 0, amax, history[0])
        rolled = torch.cat([history[1:], latest[None]])
        peak = latest if algorithm == "most_recent" else rolled.max(0).values * (latest != 0)
        rolled[0] = 0
        history.data.copy_(torch.where(latest != 0, rolled, history))
        scale.data.copy_(torch.where(peak.isfinite() & (peak > 0), (top / peak).nan_to_num(), scale))
        if inverses:
            inverses[0][index].data.copy_(1 / scale)


@kernel
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, sm_margin, zero_centered):
    y, mean, inverse_std = elementwise.norm(x, weight, bias, eps, zero_centered)
    return quantize(y.to(DTYPES[int(dtype)]), quantizer), mean, inverse_std


@kernel
def rmsnorm_fwd(x, weight, *rest):
    return layernorm_fwd(x, weight, None, *rest)


@kernel
def layernorm_bwd(grad, x, mean, inverse_std, weight, sm_margin, zero_centered):
    return elementwise.norm_backward(grad, x, mean, inverse_std, weight, zero_centered)


@kernel
def rmsnorm_bwd(grad, x, inverse_std, weight, sm_margin, zero_centered):
    return elementwise.norm_backward(grad, x, None, inverse_std, weight, zero_centered)[:2]


def _add_activation(name):
    def forward(x, quantizer):
        return quantize(elementwise.activate(name, x).to(x.dtype), quantizer)

    def backward(grad, x, quantizer):
        return quantize(elementwise.activate_backward(name, grad, x).to(x.dtype), quantizer)

    def backward_and_bias(grad, x, quantizer):
        return bgrad_quantize(backward(grad, x, None), quantizer)

    for prefix, function in (("", forward), ("d", backward), ("dbias_d", backward_and_bias)):
        function.__name__ = prefix + name
        kernel(function)


for _name in elementwise.ACTIVATIONS:
    _add_activation(_name)


@kernel
def split_quantize(x, sizes, quantizers, **_):
    return [quantize(part, quantizer) for part, quantizer in zip(x.split(sizes), quantizers, strict=True)]


@kernel
def te_general_grouped_gemm(A, trans_a, B, trans_b, out, out_dtype, sizes, bias, bias_dtype, single_output, *rest):
    _gelu_in, grad, workspaces, workspace_size, accumulate, split_accumulator, _sm_margin = rest
    assert not any(it.numel() for it in bias), "the TE harness has no grouped matmul with a bias"
    outputs = out[0].split(sizes) if single_output else out
    for a, b, output in zip(A, B, outputs, strict=True):
        settings = workspaces[0], workspace_size, accumulate, split_accumulator
        generic_gemm(a, trans_a, b, trans_b, output, None, out_dtype, None, bias_dtype, False, None, grad, *settings)
    return bias
