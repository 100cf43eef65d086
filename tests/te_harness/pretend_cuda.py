"""A `torch` for TE's own modules, which says "H100" and allocates on the CPU."""

import contextlib
import sys
import types

import torch

from tests.te_harness.extension import tex

CAPABILITY = (9, 0)


class Overlay:
    """A module with some of its names replaced."""

    def __init__(self, real, **replaced):
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


class CudaGenerator:
    """CUDA's generator, a stream apart from the CPU's. Draw from `.generator` to imitate dropout on a GPU."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def get_state(self):
        return self.generator.get_state()

    def set_state(self, state):
        self.generator.set_state(state)

    def graphsafe_get_state(self):
        return self.generator

    def graphsafe_set_state(self, generator):
        self.generator = generator

    def clone_state(self):
        return torch.Generator().set_state(self.get_state())


def do_nothing(*args, **kwargs):
    pass


def _on_cpu(function):
    def call(*args, **kwargs):
        device = kwargs.get("device")
        if isinstance(device, int) or (device is not None and torch.device(device).type == "cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)

    return call


CUDA_GENERATOR = CudaGenerator()
_PROPERTIES = types.SimpleNamespace(major=CAPABILITY[0], minor=CAPABILITY[1], multi_processor_count=132)
_FACTORIES = ("empty", "zeros", "ones", "full", "tensor", "arange", "empty_like", "zeros_like")
TORCH = Overlay(
    torch,
    cuda=Overlay(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        synchronize=do_nothing,
        get_device_properties=lambda *_: _PROPERTIES,
        get_device_capability=lambda *_: CAPABILITY,
        is_current_stream_capturing=lambda: False,
        default_generators=(CUDA_GENERATOR,),
        nvtx=Overlay(torch.cuda.nvtx, range_push=do_nothing, range_pop=do_nothing, range=contextlib.nullcontext),
    ),
    version=Overlay(torch.version, cuda="12.9"),
    ops=Overlay(torch.ops, tex_ts=tex),
    # The CPU's autocast plays CUDA's.
    is_autocast_enabled=lambda device="cpu": torch.is_autocast_enabled(device),
    get_autocast_dtype=lambda device: torch.get_autocast_dtype("cpu"),
    get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"),
    load=lambda file, **kwargs: torch.load(file, **{**kwargs, "map_location": "cpu"}),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


def show_tensors_as_cuda():
    """To TE's code, and to no other, every tensor is on the GPU already."""

    def te_is_calling():
        return sys._getframe(2).f_globals.get("__name__", "").startswith("transformer_engine.")

    is_cuda, cuda = torch._C.TensorBase.is_cuda, torch.Tensor.cuda
    torch.Tensor.is_cuda = property(lambda tensor: te_is_calling() or is_cuda.__get__(tensor))
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor if te_is_calling() else cuda(tensor, *args, **kwargs)
