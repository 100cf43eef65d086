"""The two block-scaled formats, from their definitions.

blockwise: a scale for each 128 values along the contraction, or for each 128 × 128 tile of a weight. It is a power of
two in fp32, and the columnwise copy is stored transposed.
mxfp8 (OCP Microscaling): a power of two for each 32 values along the contraction, stored as its exponent plus 127.
As in TE, the exponent is rounded up, so that no value is clipped. The columnwise copy is not transposed.
"""

import torch
import torch.nn.functional as F

from tests.te_harness.extension import DTYPES


def is_block_quantizer(quantizer):
    return type(quantizer).__name__ in ("Float8BlockQuantizer", "MXFP8Quantizer")


def is_block_scaled(x):
    return hasattr(x, "_rowwise_scale_inv")


def create_empty(quantizer, shape, dtype):
    from transformer_engine.pytorch.tensor import float8_blockwise_tensor, mxfp8_tensor

    shape, mx = tuple(shape), type(quantizer).__name__ == "MXFP8Quantizer"
    if mx:
        classes = mxfp8_tensor.MXFP8TensorStorage, mxfp8_tensor.MXFP8Tensor
        fields = {"with_gemm_swizzled_scales": False}
    else:
        classes = float8_blockwise_tensor.Float8BlockwiseQTensorStorage, float8_blockwise_tensor.Float8BlockwiseQTensor
        fields = {"is_2D_scaled": quantizer.block_scaling_dim == 2}
    for layout, used in (("rowwise", quantizer.rowwise_usage), ("columnwise", quantizer.columnwise_usage)):
        columnwise = layout == "columnwise"
        data_shape = (shape[-1], *shape[:-1]) if columnwise and not mx else shape
        scales = torch.zeros(quantizer.get_scale_shape(shape, columnwise), dtype=torch.uint8 if mx else torch.float32)
        fields[f"{layout}_data"] = torch.empty(data_shape, dtype=torch.uint8) if used else None
        fields[f"{layout}_scale_inv"] = scales if used else None
    fields |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if quantizer.internal:
        return classes[0](fake_dtype=dtype, **fields)
    return classes[1](shape=shape, dtype=dtype, device=torch.device("cpu"), **fields)


def fill(result, x):
    fp8, matrix = DTYPES[int(result._fp8_dtype)], x.float().flatten(0, -2)
    for columnwise in (False, True):
        data, stored = _layout(result, columnwise)
        if data is None:
            continue
        values, tile = matrix.T if columnwise else matrix, _tile(result)
        if values.shape[1] % tile[1]:
            raise RuntimeError(f"A block-scaled tensor needs whole blocks of {tile[1]}, got {values.shape[1]}")
        amax = F.max_pool2d(values.abs()[None], tile, ceil_mode=True)[0]
        # The smallest power of two by which the block's largest value, divided, still fits.
        mantissa, exponent = torch.frexp(amax / torch.finfo(fp8).max)
        exponent = (exponent - (mantissa == 0.5).int()).clamp(-126, 126)
        scales = torch.where(amax.isfinite(), exponent.float().exp2(), torch.nan)
        cast = (values / _spread(scales, tile, values.shape)).to(fp8).view(torch.uint8)
        _as_matrix(result, data.data, columnwise).copy_(cast)
        _scales(result, stored.data, columnwise, amax.shape).copy_(exponent + 127 if _is_mx(result) else scales)
    return result


def to_float(x, columnwise):
    """The values that a matmul would see in this layout, in the shape of the original."""
    columnwise = x._rowwise_data is None if columnwise is None else columnwise
    data, stored = _layout(x, columnwise)
    assert data is not None, "a matmul's operand lacks the layout it needs"
    values, tile = _as_matrix(x, data, columnwise).view(DTYPES[int(x._fp8_dtype)]).float(), _tile(x)
    scales = _scales(x, stored, columnwise, [-(-size // step) for size, step in zip(values.shape, tile, strict=True)])
    values = values * _spread((scales.float() - 127).exp2() if _is_mx(x) else scales, tile, values.shape)
    if not columnwise:
        return values.reshape(data.shape)
    return values.T.reshape(data.shape if _is_mx(x) else (*data.shape[1:], len(data)))


def _is_mx(x):
    return not hasattr(x, "_is_2D_scaled")


def _tile(x):
    return (1, 32) if _is_mx(x) else (128, 128) if x._is_2D_scaled else (1, 128)


def _layout(x, columnwise):
    return (x._columnwise_data, x._columnwise_scale_inv) if columnwise else (x._rowwise_data, x._rowwise_scale_inv)


def _as_matrix(x, data, columnwise):
    """A view whose rows run along the contraction."""
    if not columnwise:
        return data.flatten(0, -2)
    return data.flatten(0, -2).T if _is_mx(x) else data.flatten(1)


def _scales(x, stored, columnwise, shape):
    """A view with one entry for each tile of `_as_matrix`, without the padding."""
    transposed = columnwise if _is_mx(x) else not x._is_2D_scaled
    return (stored.T if transposed else stored)[: shape[0], : shape[1]]


def _spread(scales, tile, shape):
    return scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]
