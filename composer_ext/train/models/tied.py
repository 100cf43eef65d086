"""One gradient buffer for an embedding that is the output layer too.

Autograd would build a second one, nearly all zeros, at the very end of backward, when every other gradient is alive.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


def look_up(embedding: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings of `ids`, and the weight to hand to the fused loss, and to nothing else."""
    weight = embedding.weight
    # On a GPU `index_add_` adds in no fixed order, and in 16 bits it rounds at each token.
    if weight.is_cpu and weight.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _SharedGradient.apply(weight, ids)
    return embedding(ids), weight


class _SharedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return functional.embedding(ids, weight), weight.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_embedded: Tensor, d_weight: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return d_weight.index_add_(0, ids.flatten(), d_embedded.flatten(0, -2)), None
