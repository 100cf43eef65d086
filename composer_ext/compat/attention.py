"""The private and version-dependent names by which torch reaches its attention kernels."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import attention

# torch 2.10 began to offer FlashAttention 3 and 4 in place of its own copy of FlashAttention 2.
LATER_FLASH: tuple[str, ...] = ()
if torch.__version__ >= (2, 10):  # type: ignore[operator]
    LATER_FLASH = tuple(attention.list_flash_attention_impls())  # type: ignore[attr-defined]


def activate_later_flash(name: str) -> None:
    """From now on, SDPA's flash backend runs this one of `LATER_FLASH`."""
    attention.activate_flash_attention_impl(name)  # type: ignore[attr-defined]


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention on [batch, heads, length, width], by the operation that SDPA calls for cuDNN.

    SDPA itself asks cuDNN for another kernel where no gradient is wanted, as in a reentrant checkpoint's forward.
    The recompute must repeat that forward bit for bit.
    """
    if torch.compiler.is_compiling() and not _TRACES_ANY_LAYOUT:
        query = _contiguous_copy(query)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True, scale=scale)[0]


@torch.library.custom_op("composer_ext::contiguous_copy", mutates_args=())
def _contiguous_copy(tensor: Tensor) -> Tensor:
    """Inside a checkpoint, inductor would give the result of `contiguous` the layout of its source."""
    return tensor.clone(memory_format=torch.contiguous_format)


_contiguous_copy.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_contiguous_copy.register_autograd(lambda ctx, gradient: gradient)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int, dropout: float, scale: float
) -> Tensor:
    """Causal attention within documents, on [batch, length, heads, width], by torch's own FlashAttention.

    `nn.attention.varlen` calls this operation too, and FlashAttention 3 and 4 replace it. That module is not in torch
    2.7, and its first releases took no window, scale or grouped heads.
    """
    # The two lengths only size the launch, so the row's length will do and spares reading the true maximum.
    length, parts = query.shape[1], (part.flatten(0, 1) for part in (query, key, value))
    sizes = {"window_size_left": window, "window_size_right": 0} if window >= 0 else {}
    mixed = torch.ops.aten._flash_attention_forward(
        *parts, starts, starts, length, length, dropout, True, False, scale=scale, **sizes
    )[0]
    return mixed.unflatten(0, query.shape[:2])


def is_fake(tensor: Tensor) -> bool:
    """Whether the planner is tracing. Under torch.compile, a real tensor still has its own type."""
    return isinstance(tensor, FakeTensor)


def use_plain_experts(model: torch.nn.Module) -> None:
    """From transformers 5, experts run through grouped matmuls unless told otherwise."""
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # type: ignore[operator]


def _traces_any_layout() -> bool:
    """The kernel lays its output out as the query is. torch 2.7 tells inductor that it is always contiguous."""
    query = torch.empty(1, 4, 2, 8, device="meta").transpose(1, 2)
    output = torch.ops.aten._scaled_dot_product_cudnn_attention(query, query, query, None, True)[0]
    return output.stride() == query.stride()


_TRACES_ANY_LAYOUT = _traces_any_layout()


def _cpu_takes_groups() -> bool:
    """Given fewer heads of keys than of queries, torch 2.7's SDPA on a CPU gives way to plain matmuls."""
    query, key = torch.empty(1, 2, 2, 8, device="cpu"), torch.empty(1, 1, 2, 8, device="cpu")
    backend = torch._fused_sdp_choice(query, key, key, is_causal=True, enable_gqa=True)
    return backend == attention.SDPBackend.FLASH_ATTENTION.value


CPU_TAKES_GROUPS = _cpu_takes_groups()
