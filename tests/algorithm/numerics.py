"""The backends and recipes of torchao that can run on a CPU."""

import pytest
import torch
import torchao
from packaging.version import Version


def _cpu_multiplies_fp8(rows, columns):
    matrix = torch.ones(16, 16).to(torch.float8_e4m3fn)
    try:
        torch._scaled_mm(matrix, matrix.T, torch.ones(rows), torch.ones(columns), out_dtype=torch.bfloat16)
    except RuntimeError:
        return False
    return True


def _real(recipe, *scale_shapes):
    reason = f"this torch has no {recipe} FP8 matmul for a CPU"
    return pytest.param(
        "torchao", recipe, marks=pytest.mark.skipif(not _cpu_multiplies_fp8(*scale_shapes), reason=reason)
    )


EMULATED = [pytest.param("emulated", recipe) for recipe in ("tensorwise", "rowwise", "mxfp8")]
# torchao's own path, through torch's FP8 matmul.
REAL = [_real("tensorwise", (), ()), _real("rowwise", (16, 1), (1, 16))]

HAS_MX_KERNELS = Version(torchao.__version__) >= Version("0.18")
needs_mx_kernels = pytest.mark.skipif(not HAS_MX_KERNELS, reason="torchao's MXFP8 layer came in 0.18")
