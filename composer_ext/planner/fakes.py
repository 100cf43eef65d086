"""A model without its memory. Fake tensors are always on the CPU: fake CUDA ones abort autograd where no GPU is."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from composer_ext.compat.tracing import tree_flatten, tree_map_only, without_dispatch_modes
from composer_ext.errors import ComposerExtError

_MOST_POSITIONS = 2**20


def storageless_copy(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    place: AbstractContextManager[Any],
    dtype: torch.dtype | None = None,
) -> tuple[nn.Module, list[Optimizer]]:
    """Copies whose tensors are made in `place`, the meta device or a fake mode, with weights in `dtype`. Ties hold."""
    # The Trainer gives the model its logger, which leads to everything else.
    stand_ins: dict[int, Any] = {id(getattr(model, "logger", None)): None}
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    with place:
        for tensor in chain(model.buffers(), attributes):
            stand_ins[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype)
        for weight in model.parameters():
            empty = torch.empty(weight.shape, dtype=(weight.is_floating_point() and dtype) or weight.dtype)
            stand_ins[id(weight)] = nn.Parameter(empty, weight.requires_grad)
    stand_ins |= {id(optimizer.state): defaultdict(dict) for optimizer in optimizers}
    try:
        return copy.deepcopy((model, list(optimizers)), stand_ins)
    except (TypeError, RuntimeError) as error:
        raise untraceable(f"{type(model).__name__} can't be deep-copied: {error}") from error


def untraceable(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "The planner can't trace this model.",
        cause,
        "Remove `budget` and set `checkpoint.targets` yourself. For llm-foundry's YAML, `composer-ext plan` gives one.",
        id="untraceable",
    )


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """For dropout, CUDA's fused kernels keep only a seed. The CPU's would give way to plain matmuls."""
    kwargs.pop("dropout_p", None)
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args[1:], **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA's mask has one byte a value."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _in_fp32_under_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(*args: Any, **kwargs: Any) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return function(*args, **kwargs)

    return widened


AS_ON_CUDA: dict[Any, Callable[..., Tensor]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
    **{
        function: _in_fp32_under_autocast(function)
        for function in (functional.layer_norm, functional.softmax, functional.log_softmax, Tensor.softmax)
    },
}
"""Where the CPU's operation keeps other tensors for backward than CUDA's, one that keeps CUDA's."""


class AsOnCuda(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return AS_ON_CUDA.get(func, func)(*args, **(kwargs or {}))


class RealPositions(TorchFunctionMode):
    """Gives real values to `torch.arange`'s integers, and to the small integer tensors that follow from them alone.

    transformers 5 looks for packed sequences in the positions. In fake ones it can't, so it builds a mask and repeats
    keys and values for it, which the real run does not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._real: set[Tensor] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = {leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)}
        known = inputs <= self._real if inputs else func is torch.arange
        if known and isinstance(result, Tensor) and _could_be_positions(result):
            with without_dispatch_modes():
                result = func(*args, **kwargs)
            self._real.add(result)
        return result


def _could_be_positions(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.bool) and tensor.dim() <= 2 and tensor.numel() <= _MOST_POSITIONS
