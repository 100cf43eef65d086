"""Transformer Engine's compiled kernels, as stand-ins that only record what each reads, writes and launches.

TE's real Python decides which of them run, and on what. They follow TE 2.19's C++ with its default settings: the
torch extension (csrc/extensions and csrc/quantizer.cpp), and the core library for what one call launches. The small
workspaces of column sums are left out.
"""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.counts.ledger import LEDGER
from tests.te_harness.install import install
from tests.te_harness.wheel import fetch

_RECIPES = {
    "Float8Quantizer": "delayed",
    "Float8CurrentScalingQuantizer": "tensorwise",
    "Float8BlockQuantizer": "blockwise",
    "MXFP8Quantizer": "mxfp8",
}
_ACTIVATIONS = ("gelu", "qgelu", "relu", "srelu", "silu")
_GATED_ACTIVATIONS = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu")


@cache
def install_te(version: str) -> None:
    """Import TE over these kernels, through the tests' harness. This must come before anything imports Composer."""
    sys.path.insert(0, str(fetch(version)))
    importlib.import_module("tests.te_harness.kernels")
    tex = importlib.import_module("tests.te_harness.extension").tex
    for name, value in list(vars(tex).items()):
        # The harness's own kernels would compute, and record nothing.
        if name != "__getattr__" and inspect.isfunction(value) and hasattr(value, "__wrapped__"):
            setattr(tex, name, partial(_not_counted, name))
    for name, function in _kernels().items():
        setattr(tex, name, torch.no_grad()(partial(_call, function)))
    install(version)
    # The harness shows TE an H100 and this torch's CUDA version. These recipes' kernels don't depend on either.
    quantization = importlib.import_module("transformer_engine.pytorch.quantization")
    quantization._MXFP8_SUPPORT = quantization._FP8_BLOCK_SCALING_SUPPORT = (True, "")


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _not_counted(name: str, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"benchmarks/counts/te_kernels.py has no stand-in for TE's {name}")


def _kernels() -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "create_empty_quantized_tensor": _empty_quantized,
        "quantize": _quantize,
        "dequantize": _dequantize,
        "fp8_transpose": _transpose,
        "bgrad_quantize": _bias_gradient_and_cast,
        "generic_gemm": _matmul,
        "layernorm_fwd": partial(_norm, "layernorm"),
        "rmsnorm_fwd": lambda x, weight, *rest: _norm("rmsnorm", x, weight, None, *rest),
        "layernorm_bwd": lambda grad, x, mean, rstd, weight, *_: _norm_backward("layernorm", weight, 2, grad, x),
        "rmsnorm_bwd": lambda grad, x, rstd, weight, *_: _norm_backward("rmsnorm", weight, 1, grad, x),
        "rmsnorm_bwd_add": lambda grad, x, add, rstd, weight, *_: _norm_backward("rmsnorm", weight, 1, grad, x, add),
        "fused_rope_forward": partial(_rotary, "rotary"),
        "fused_rope_backward": partial(_rotary, "rotary backward"),
        "fused_qkv_rope_forward": _qkv_rotary,
        "fused_qkv_rope_backward": _qkv_rotary_backward,
        "fused_amax_and_scale_update_after_reduction": _update_scales,
    }
    for name in (*_ACTIVATIONS, *_GATED_ACTIVATIONS):
        kernels[name] = partial(_activation, name)
        kernels[f"d{name}"] = partial(_activation_backward, name)
    return kernels | {f"dbias_d{name}": partial(_activation_and_bias_backward, name) for name in _ACTIVATIONS}


def _recipe(quantizer: Any) -> str | None:
    return None if quantizer is None else _RECIPES[type(quantizer).__name__]


def _launch(name: str, reads: Any = (), writes: Any = ()) -> None:
    LEDGER.launch(f"te: {name}", reads, writes)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return importlib.import_module("tests.te_harness.extension").DTYPES[int(dtype)]


def _empty_quantized(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Any:
    kind = type(quantizer)
    if _recipe(quantizer) == "delayed":  # It does not describe its tensors, which are those of the tensorwise recipe.
        kind = sys.modules[kind.__module__].Float8CurrentScalingQuantizer
    specs = kind.inner_tensor_specs(quantizer, tuple(shape))
    buffers = {name: torch.empty(size, dtype=element) for name, (size, element) in specs.items()}
    metadata = kind.storage_metadata(quantizer, dtype) | {"is_tensor": not quantizer.internal, "requires_grad": False}
    return metadata["cls"].__tensor_unflatten__(buffers, metadata, shape, None)


def _buffers(quantized: Any) -> list[Tensor | None]:
    """Its data in each layout that it has, and its scales."""
    return [getattr(quantized, attribute) for attribute, _ in quantized._INNER_TENSORS]


def _cast(name: str, reads: Any, result: Any) -> Any:
    LEDGER.counts.casts += 1
    _launch(name, reads, _buffers(result))
    return result


def _quantize(x: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    if quantizer is None:
        return x
    x = x.contiguous()
    if _recipe(quantizer) == "tensorwise":
        _launch("zero the amax")
        _launch("amax", x)
        _launch("scale from the amax")
    return _cast("cast", x, _empty_quantized(quantizer, x.shape, x.dtype) if output is None else output)


def _dequantize(x: Any, dtype: Any) -> Tensor:
    result = torch.empty(x.size(), dtype=_torch_dtype(dtype))
    _launch("cast back", torch.empty(x.size(), dtype=torch.uint8), result)
    return result


def _transpose(x: Tensor, dtype: Any, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape[-1], *x.shape[:-1]) if out is None else out
    _launch("transpose", x, out)
    return out


def _produce(name: str, reads: Any, like: Tensor, quantizer: Any, casts: Sequence[str], transposes: bool) -> Any:
    """A kernel whose result is cast to FP8: by itself under the recipes in `casts`, and otherwise by a second pass."""
    recipe = _recipe(quantizer)
    if recipe in casts:
        result = _empty_quantized(quantizer, like.shape, like.dtype)
        if recipe == "mxfp8" or transposes or result._transpose is None:
            return _cast(f"{name} and cast", reads, result)
        LEDGER.counts.casts += 1
        _launch(f"{name} and cast", reads, result._data)
        _launch("transpose", result._data, result._transpose)
        return result
    if recipe != "tensorwise":
        _launch(name, reads, like)
        return _quantize(like, quantizer)
    # The scale needs the whole result's amax, so the kernel can find that but not cast.
    _launch("zero the amax")
    _launch(f"{name} and amax", reads, like)
    _launch("scale from the amax")
    return _cast("cast", like, _empty_quantized(quantizer, like.shape, like.dtype))


def _norm(
    name: str, x: Tensor, weight: Tensor, bias: Any, eps: float, out: Any, quantizer: Any, dtype: Any, *_: Any
) -> Any:
    normed = torch.empty(x.shape, dtype=_torch_dtype(dtype))
    result = _produce(name, (x, weight, bias), normed, quantizer, casts=["delayed"], transposes=False)
    mean, rstd = (torch.empty(math.prod(x.shape[:-1])) for _ in range(2))
    return result, mean if name == "layernorm" else None, rstd


def _norm_backward(name: str, weight: Tensor, parameters: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    inputs = tuple(tensor.contiguous() for tensor in inputs)
    grad_x, grads = torch.empty_like(inputs[1]), [torch.empty_like(weight) for _ in range(parameters)]
    _launch(f"{name} backward", (inputs, weight), grad_x)
    _launch("finish column sums", writes=grads)
    return grad_x, *grads


def _activation(name: str, x: Tensor, quantizer: Any) -> Any:
    gated = name in _GATED_ACTIVATIONS
    result = x.new_empty(*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])
    return _produce(name, x.contiguous(), result, quantizer, casts=["delayed", "mxfp8"], transposes=not gated)


def _activation_backward(name: str, grad: Tensor, x: Tensor, quantizer: Any) -> Any:
    reads, gated = (grad.contiguous(), x.contiguous()), name in _GATED_ACTIVATIONS
    return _produce(f"d{name}", reads, x.new_empty(x.shape), quantizer, ["delayed", "mxfp8"], transposes=not gated)


def _activation_and_bias_backward(name: str, grad: Tensor, x: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    result = _activation_backward(name, grad, x, quantizer)
    return _bias_gradient(x, fused=_recipe(quantizer) in ("delayed", "mxfp8")), result


def _bias_gradient_and_cast(grad: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    grad, recipe = grad.contiguous(), _recipe(quantizer)
    fused = recipe == "mxfp8" or (recipe == "delayed" and quantizer.rowwise_usage and quantizer.columnwise_usage)
    return _bias_gradient(grad, fused), _quantize(grad, quantizer)


def _bias_gradient(grad: Tensor, fused: bool) -> Tensor:
    result = grad.new_empty(grad.shape[-1])
    if fused:  # The cast has left partial sums.
        _launch("finish column sums", writes=result)
    else:
        _launch("bias gradient", grad, result)
    return result


def _matmul(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: Any,
    bias: Tensor | None,
    bias_dtype: Any,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    *_: Any,
    **__: Any,
) -> tuple[Any, Tensor | None, Tensor | None, None]:
    """cuBLAS adds the bias, applies GELU or its derivative, and sums a bias's gradient, all within the matmul."""
    (*a_rows, a_columns), (*b_rows, b_columns) = a.size(), b.size()
    width, contraction = (math.prod(a_rows), a_columns) if transpose_a else (a_columns, math.prod(a_rows))
    shape = (b_columns, width) if transpose_b else (*b_rows, width)
    for operand, rowwise in ((a, transpose_a), (b, not transpose_b)):
        if type(operand).__name__.startswith("MXFP8") and not operand._with_gemm_swizzled_scales:
            scales = operand._rowwise_scale_inv if rowwise else operand._columnwise_scale_inv
            _launch("swizzle scales", scales, scales)
    in_fp8 = hasattr(a, "_INNER_TENSORS")
    LEDGER.matmul("te: matmul", shape, contraction, torch.float8_e4m3fn if in_fp8 else a.dtype)
    if out is None:
        out = torch.empty(shape, dtype=a.dtype if out_dtype is None else _torch_dtype(out_dtype))
    bias_gradient = out.new_empty(b_columns) if grad and bias is not None else None
    if gelu and not grad:
        gelu_in = torch.empty_like(out)
    if in_fp8 and _recipe(quantizer) == "delayed":
        LEDGER.counts.casts += 1
        return _empty_quantized(quantizer, shape, out.dtype), bias_gradient, gelu_in, None
    return _quantize(out, quantizer), bias_gradient, gelu_in, None


def _rotary(name: str, x: Tensor, angles: Tensor, *_: Any) -> Tensor:
    result = x.new_empty(x.shape)
    _launch(name, (x, angles), result)
    return result


def _qkv_rotary(qkv: Tensor, q_angles: Tensor, k_angles: Tensor, starts: Any, widths: list[int], *_: Any) -> Any:
    """Each group of heads holds its queries, its key and its value."""
    batch, length, groups, _ = qkv.shape
    results = [qkv.new_empty(batch, length, groups * width // widths[-1], widths[-1]) for width in widths]
    _launch("rotary", (qkv, q_angles, k_angles), results)
    return tuple(results)


def _qkv_rotary_backward(
    q: Tensor, k: Tensor, v: Tensor, q_angles: Tensor, k_angles: Tensor, widths: list[int], *_: Any
) -> Tensor:
    result = v.new_empty(*v.shape[:-1], sum(widths))
    _launch("rotary backward", (q, k, v, q_angles, k_angles), result)
    return result


def _update_scales(amaxes: Tensor, histories: list[Tensor], scales: list[Tensor], *_: Any) -> None:
    _launch("update scales", (amaxes, histories), (histories, scales))
