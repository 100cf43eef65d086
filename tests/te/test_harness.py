"""The harness's kernels, against plain torch and against the formats' definitions worked out by hand."""

import math

import pytest
import torch
import transformer_engine.pytorch as te

from composer_ext.core.fusion.spec import ACTIVATIONS
from tests.te.conftest import EVERY_RECIPE
from tests.te_harness import elementwise
from tests.te_harness.block_scaled import to_float
from tests.te_harness.extension import tex


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_derivative(name):
    x = (3 * torch.randn(8, 16)).requires_grad_()
    y = ACTIVATIONS[name](x)
    gradient = torch.randn_like(y)
    y.backward(gradient)
    torch.testing.assert_close(elementwise.activate(name, x), y)
    torch.testing.assert_close(elementwise.activate_backward(name, gradient, x), x.grad, rtol=1e-4, atol=1e-4)


def by_hand(matrix, rows, columns):
    result = torch.empty_like(matrix)
    for top in range(0, len(matrix), rows):
        for left in range(0, matrix.shape[1], columns):
            tile = matrix[top : top + rows, left : left + columns]
            scale = 2.0 ** math.ceil(math.log2(tile.abs().max() / 448))
            result[top : top + rows, left : left + columns] = (tile / scale).to(torch.float8_e4m3fn).float() * scale
    return result


def test_each_block_scaled_format_that_this_release_has():
    x = torch.randn(128, 256) * (8 * torch.randn(128, 256)).exp2()
    formats = []
    if "blockwise" in EVERY_RECIPE:
        for dimensions, rows in ((1, 1), (2, 128)):
            both = {"rowwise": True, "columnwise": True, "block_scaling_dim": dimensions}
            formats.append((te.Float8BlockQuantizer(tex.DType.kFloat8E4M3, **both), rows, 128))
    if "mxfp8" in EVERY_RECIPE:
        formats.append((te.MXFP8Quantizer(tex.DType.kFloat8E4M3), 1, 32))
    assert len(formats) == (3 if hasattr(te, "MXFP8Quantizer") else 0)
    for quantizer, rows, columns in formats:
        quantized = quantizer(x)
        assert torch.equal(to_float(quantized, columnwise=False), by_hand(x, rows, columns))
        assert torch.equal(to_float(quantized, columnwise=True), by_hand(x, columns, rows))
        if columns == 128:  # TE reads this format in Python too, and so checks where the scales lie.
            assert torch.equal(quantized.dequantize(), by_hand(x, rows, columns))
