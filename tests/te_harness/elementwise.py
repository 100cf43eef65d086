"""Norms and activations in fp32, written out from their formulas. Both generations of kernels use them."""

import math

import torch


def norm(x, weight, bias, eps, zero_centered):
    """The output, the mean and 1 / deviation. With no bias it is RMSNorm, which has no mean."""
    values = x.float()
    mean = None if bias is None else values.mean(-1, keepdim=True)
    centered = values if bias is None else values - mean
    inverse_std = (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = centered * inverse_std * (weight.float() + zero_centered)
    return (
        (y, None, inverse_std.flatten()) if bias is None else (y + bias.float(), mean.flatten(), inverse_std.flatten())
    )


def norm_backward(grad, x, mean, inverse_std, weight, zero_centered):
    grad, values = grad.float().reshape(-1, weight.numel()), x.float().reshape(-1, weight.numel())
    normed = (values if mean is None else values - mean[:, None]) * inverse_std[:, None]
    scaled = grad * (weight.float() + zero_centered)
    grad_x = scaled - normed * (scaled * normed).mean(-1, True) - (0 if mean is None else scaled.mean(-1, True))
    grad_x = (grad_x * inverse_std[:, None]).to(x.dtype).view(x.shape)
    return grad_x, (grad * normed).sum(0).to(weight.dtype), grad.sum(0).to(weight.dtype)


def _gelu(x):
    root = math.sqrt(2 / math.pi)
    tanh = torch.tanh(root * (x + 0.044715 * x**3))
    return x * (1 + tanh) / 2, (1 + tanh) / 2 + x * (1 - tanh**2) * root * (1 + 3 * 0.044715 * x**2) / 2


def _swish(x, slope):
    sigmoid = torch.sigmoid(slope * x)
    return x * sigmoid, sigmoid * (1 + slope * x * (1 - sigmoid))


# Each gives its value and its derivative.
_PLAIN = {
    "gelu": _gelu,
    "qgelu": lambda x: _swish(x, 1.702),
    "silu": lambda x: _swish(x, 1),
    "relu": lambda x: (x.clamp(min=0), (x > 0).float()),
    "srelu": lambda x: (x.clamp(min=0) ** 2, 2 * x.clamp(min=0)),
}
_GATED = {"geglu": "gelu", "reglu": "relu", "swiglu": "silu"}
ACTIVATIONS = (*_PLAIN, *_GATED)


def activate(name, x):
    if name in _PLAIN:
        return _PLAIN[name](x.float())[0]
    gate, up = x.float().chunk(2, -1)
    return _PLAIN[_GATED[name]](gate)[0] * up


def activate_backward(name, grad, x):
    if name in _PLAIN:
        return grad.float() * _PLAIN[name](x.float())[1]
    gate, up = x.float().chunk(2, -1)
    value, slope = _PLAIN[_GATED[name]](gate)
    return torch.cat([grad.float() * up * slope, grad.float() * value], -1)
