"""What a fused norm returns in place of its output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_ext.compat.containers import tree_map
from composer_ext.compat.fusion import register_pytree_node

# What a block may ask of a norm's output without needing its values.
DESCRIPTIONS = ("shape", "size", "dim", "ndim", "dtype", "device")


@dataclass(eq=False)
class Deferred:
    """It holds the norm's weights as tensors, so that checkpoints and FSDP units on the way see them as inputs."""

    compute: Callable[[Tensor], Tensor]
    """Gives the norm's output after all, to a reader that the block's sample input did not bring out."""
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def output(self) -> Tensor:
        return self.compute(self.x)

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def device(self) -> torch.device:
        return self.x.device

    def size(self, *dim: int) -> Any:
        return self.x.size(*dim)

    def dim(self) -> int:
        return self.x.dim()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.output(), name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = computed((args, kwargs or {}))
        return func(*args, **kwargs)


def computed(values: Any) -> Any:
    """`values`, with the norm's output in place of each `Deferred`."""

    def is_deferred(value: Any) -> bool:
        return isinstance(value, Deferred)

    return tree_map(lambda value: value.output() if is_deferred(value) else value, values, is_leaf=is_deferred)


def _operator(name: str) -> Callable[..., Any]:
    return lambda deferred, *others: getattr(deferred.output(), name)(*others)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "matmul", "pow", "neg", "getitem"):
    setattr(Deferred, f"__{_name}__", _operator(f"__{_name}__"))

register_pytree_node(
    Deferred,
    lambda deferred: ([deferred.x, deferred.weight, deferred.bias], deferred.compute),
    lambda tensors, compute: Deferred(compute, *tensors),
)
