"""The module that stands in for `transformer_engine_torch`: its types, and the way to add a kernel."""

import enum
import functools
import importlib.metadata
import types

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.te_harness import CALLS

VERSION = tuple(int(part) for part in importlib.metadata.version("transformer_engine").split(".")[:2])
DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16, 7: torch.float8_e4m3fn, 8: torch.float8_e5m2}
tex = types.ModuleType("transformer_engine_torch")


class _Absent(type):
    """What the harness lacks: fit for annotations and enum tables, and an error when called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"The TE harness has no kernel {cls.__name__}")


@functools.cache
def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name, (), {})


def _add_enum(name, members):
    setattr(tex, name, enum.IntEnum(name, members, module=tex.__name__, start=0))


def kernel(function):
    """Add a kernel. Like a CUDA one, it is invisible to autograd, autocast and dispatch modes."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        CALLS[function.__name__] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
            return function(*args, **kwargs)

    setattr(tex, function.__name__, launch)
    return function


tex.__getattr__ = _absent
tex.get_cublasLt_version = lambda: 120604
tex.get_cudnn_version = lambda: 91200
tex.get_num_cublas_streams = lambda: 4
_add_enum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6, "kFloat8E4M3": 7, "kFloat8E5M2": 8}
    | {"kFloat4E2M1": 10}
    | ({"kFloat8E8M0": 9, "kFloat8UE5M3": 11} if VERSION >= (2, 21) else {}),
)
_add_enum("FP8FwdTensors", [f"GEMM{gemm}_{role}" for gemm in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")])
_add_enum("FP8BwdTensors", [f"GRAD_{role}{gemm}" for gemm in (1, 2, 3) for role in ("OUTPUT", "INPUT")])
_add_enum(
    "NVTE_Fused_Attn_Backend",
    {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
    | ({"NVTE_F16_max512_seqlen": 0} if VERSION < (2, 16) else {}),
)
