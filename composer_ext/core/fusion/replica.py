"""A randomly initialised replica of a block, and a small input for it. The block itself may be on the meta device."""

import copy
import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat.fusion import hook_tables, use_plain_kernels, without_dispatch_modes

_SAMPLES, _TOKENS = 2, 16


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    """Real tensors with gradients, whatever the caller's mode. The run's random numbers stay as they were."""
    devices = [device] if device.type == "cuda" else []
    with (
        without_dispatch_modes(),
        torch.random.fork_rng(devices),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        reseed(device)
        yield


def reseed(device: torch.device) -> None:
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)


def replicate(block: nn.Module, device: torch.device, *, matrices: bool) -> nn.Module:
    """In fp32 and in training mode, with no hooks. Without `matrices`, those repeat one row and take no memory."""
    stand_ins: dict[int, Any] = {
        id(table): type(table)() for module in block.modules() for table in hook_tables(module)
    }
    attributes = (value for module in block.modules() for value in vars(module).values() if isinstance(value, Tensor))
    for tensor in chain(block.buffers(), attributes):
        has_values = type(tensor) is Tensor and not tensor.is_meta
        values = tensor.detach() if has_values else torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
        stand_ins[id(tensor)] = values.to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)
    for parameter in block.parameters():
        shape = parameter.shape
        values = torch.randn(shape if matrices else shape[-1:], dtype=torch.float32, device=device)
        values = values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else values.mul_(0.3).add_(0.7)
        stand_ins[id(parameter)] = nn.Parameter(values.expand(shape))
    replica = copy.deepcopy(block, stand_ins).train()
    for module in replica.modules():
        use_plain_kernels(module, sys.modules[type(module).__module__])
    return replica


def sample_arguments(replica: nn.Module, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
    """The hidden states, and keywords: rotary tables where the block takes them, and None for what else it needs."""
    width = next(module for module in replica.modules() if isinstance(module, nn.Linear)).in_features
    keywords: dict[str, Any] = {}
    for parameter in list(inspect.signature(replica.forward).parameters.values())[1:]:
        if _is_rotary(parameter.name):
            angles = torch.randn(1, _TOKENS, _rotary_width(replica) // 2, device=device).repeat(1, 1, 2)
            keywords[parameter.name] = angles.cos(), angles.sin()
        elif parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            keywords[parameter.name] = None
    hidden = torch.randn(_SAMPLES, _TOKENS, width, dtype=torch.float32, device=device, requires_grad=True)
    return hidden, keywords


def takes_rotary_tables(block: nn.Module) -> bool:
    return any(map(_is_rotary, inspect.signature(type(block).forward).parameters))


def _is_rotary(argument: str) -> bool:
    return argument.startswith("position_embeddings")


def _rotary_width(block: nn.Module) -> int:
    """transformers' names for it, the narrower first."""
    names = ("rotary_ndims", "qk_rope_head_dim", "head_dim", "head_size")
    return next(vars(module)[name] for name in names for module in block.modules() if name in vars(module))
