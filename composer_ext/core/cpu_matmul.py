"""Large fp32 matmuls on AMD's CPUs, through oneDNN.

torch sends fp32 matmuls to MKL, which is tuned for Intel's. oneDNN, also part of torch, is much faster on an
AMD with AVX-512, in the same fp32 arithmetic. On every other device this module changes nothing.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Below this many multiplications, setting oneDNN up costs more than it saves.
_SMALLEST = 2**24
_TILE_ROWS = 512


@cache
def _amd_with_avx512() -> bool:
    info = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and info.exists() and "AuthenticAMD" in info.read_text()


def onednn_is_faster() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled) and _amd_with_avx512()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return onednn_matmul(left, right) if _real_and_suited(left, right) else left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have more bits than the other two."""
    if not torch.compiler.is_compiling() and _suited(left, right) and onednn_is_faster():
        # Fake tensors take the same tiles, so that a trace sees the memory that a run needs.
        product = onednn_matmul if _real_and_suited(left, right) else torch.mm
        # oneDNN can't add into its output, so its products stay small enough for the cache.
        for rows, part in zip(total.split(_TILE_ROWS), left.split(_TILE_ROWS), strict=True):
            rows.add_(product(part.contiguous(), right))
    elif total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    # Private, but torch's public oneDNN linear takes only tensors copied into oneDNN's own layout.
    return torch.ops.mkldnn._linear_pointwise(left, weight, None if bias is None else bias.contiguous(), "none", [], "")


def with_onednn(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """torch.compile's keywords, with a pass that moves matmuls to oneDNN. A user's own tuning is left as it is."""
    tuned = keywords.get("backend", "inductor") != "inductor" or keywords.get("mode") or keywords.get("options")
    if tuned or torch.cuda.is_available() or not onednn_is_faster():
        return dict(keywords)
    return {**keywords, "options": {"post_grad_custom_post_pass": _compiler_pass()}}


def _suited(left: Tensor, right: Tensor) -> bool:
    size: Any = left.numel() * right.shape[1]
    if not isinstance(size, int):
        size = size.node.hint or 0  # The value that it was compiled for: either library is right for any other.
    return left.is_cpu and left.dtype == torch.float32 and size >= _SMALLEST


def _real_and_suited(left: Tensor, right: Tensor) -> bool:
    traced = torch.compiler.is_compiling() or type(left) is not Tensor
    return not traced and _suited(left, right) and onednn_is_faster()


@cache
def _compiler_pass() -> Any:
    # inductor documents this class as the way to add a pass and keep its cache, but has no public name for it.
    from torch._inductor.custom_graph_pass import CustomGraphPass

    operator = torch.library.custom_op("composer_ext::onednn_matmul", onednn_matmul, mutates_args=())
    operator.register_fake(lambda left, right, bias=None: left.new_empty(left.shape[0], right.shape[1]))

    class ToOneDNN(CustomGraphPass):
        """Runs after the choice of what to keep and what to recompute, and so leaves that alone."""

        def __call__(self, graph: torch.fx.Graph) -> None:
            for node in graph.nodes:
                if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not node.kwargs:
                    *bias, left, right = (argument.meta["val"] for argument in node.args)
                    if _suited(left, right) and all(term.shape == right.shape[1:] for term in bias):
                        node.target = torch.ops.composer_ext.onednn_matmul.default
                        node.args = (*node.args[-2:], *node.args[:-2])

        def uuid(self) -> bytes:
            return Path(__file__).read_bytes()

    return ToOneDNN()
