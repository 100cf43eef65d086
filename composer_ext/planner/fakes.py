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

from composer_ext.errors import ComposerExtError

_FP32_UNDER_CUDA_AUTOCAST = (functional.layer_norm, functional.softmax, functional.log_softmax, Tensor.softmax)


def hollow_copy(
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
    )


class AsOnCuda(TorchFunctionMode):
    """Where the CPU's operation keeps other tensors for backward than CUDA's, calls one that keeps CUDA's."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return False  # The model must not take its shortcuts for a CPU.
        if func is functional.scaled_dot_product_attention:
            # CUDA's fused kernels keep only a seed for dropout. The CPU's would give way to plain matmuls.
            args, kwargs = (
                (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args,
                {key: value for key, value in kwargs.items() if key != "dropout_p"},
            )
        elif func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask has one byte a value.
        elif func in _FP32_UNDER_CUDA_AUTOCAST and torch.is_autocast_enabled("cpu"):
            args = tuple(_widened(value) for value in args)
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
