"""MPT's norms. Autocast may run a norm in fp32; the low-precision ones stay in 16 bits, which halves their traffic."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_ext.core.autocast import compute_dtype


class LowPrecisionLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        bias = None if self.bias is None else self.bias.to(dtype)
        with _no_autocast(x):
            return functional.layer_norm(x.to(dtype), self.normalized_shape, self.weight.to(dtype), bias, self.eps)


class LowPrecisionRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        with _no_autocast(x):
            return functional.rms_norm(x.to(dtype), self.normalized_shape, self.weight.to(dtype), self.eps).to(x.dtype)


def build_norm(kind: str, width: int, eps: float, *, bias: bool) -> nn.Module:
    low_precision = kind.startswith("low_precision")
    if kind.endswith("rmsnorm"):
        return (LowPrecisionRMSNorm if low_precision else nn.RMSNorm)(width, eps)
    return (LowPrecisionLayerNorm if low_precision else nn.LayerNorm)(width, eps, bias=bias)


def _no_autocast(x: Tensor) -> torch.autocast:
    # The meta device has no autocast to turn off.
    return torch.autocast("cpu" if x.device.type == "meta" else x.device.type, enabled=False)
