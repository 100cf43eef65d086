"""llm-foundry's own MPTBlock, counted in the interpreter that has llm-foundry.

It runs as its YAMLs ship: on flash-attn, whose helpers gather the real tokens before attention and put them back
after it. flash-attn needs a GPU, so this file stands in for the three functions that the block calls.
"""

import importlib.machinery
import sys
import types
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from benchmarks import peer_blocks
from benchmarks.counts.blocks import BF16, count
from benchmarks.counts.ledger import Counts
from benchmarks.peer_blocks import Shape


def foundry(shape: Shape, fp8: bool, checkpointed: bool) -> Counts:
    """With `fp8`: `fc_type: te`, `te_ln_mlp` and Composer's `amp_fp8`, which is the delayed recipe."""
    from llmfoundry.models.layers.blocks import MPTBlock

    with torch.device("meta"):
        block = MPTBlock(
            shape.width,
            shape.heads,
            shape.ffn_width // shape.width,
            fc_type={"name": "te" if fp8 else "torch"},
            ffn_config={"ffn_type": "te_ln_mlp" if fp8 else "mptmlp"},
            device="meta",
        )
    block.to(BF16).to_empty(device="cpu")
    wrapped = block
    if checkpointed:
        wrapped = peer_blocks.te_checkpointed(block) if fp8 else checkpoint_wrapper(block)
    tokens, starts = torch.arange(shape.batch * shape.length), torch.arange(shape.batch + 1) * shape.length
    padding = {f"indices_{part}": tokens for part in "qkv"}
    for part in "qk":
        padding |= {f"cu_seqlens_{part}": starts, f"max_seqlen_{part}": shape.length}
    context = peer_blocks.te_autocast("delayed") if fp8 else partial(torch.autocast, "cpu", BF16)
    with (
        mock.patch.dict(sys.modules, flash_attn=_flash_attn()),
        mock.patch("llmfoundry.models.layers.attention.check_valid_inputs"),  # It wants CUDA tensors.
    ):
        return count(block, shape, partial(wrapped, flash_attn_padding_info=padding), context)


def _flash_attn() -> types.ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flash_attn", None))
    module.__version__ = "2.7.4"
    module.flash_attn_interface = types.SimpleNamespace(flash_attn_varlen_func=_attend)
    module.bert_padding = types.SimpleNamespace(
        index_first_axis=partial(_MoveRows.apply, _gather, _scatter),
        pad_input=lambda x, rows, *sizes: _MoveRows.apply(_scatter, _gather, x, rows).unflatten(0, sizes),
    )
    return module


def _attend(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return peer_blocks.attend(q[None], k[None], v[None]).view(q.shape)


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows]


def _scatter(x: Tensor, rows: Tensor) -> Tensor:
    return x.new_zeros(x.shape).index_put_((rows,), x)


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, there: Any, back: Any, x: Tensor, rows: Tensor) -> Tensor:
        context.back = back
        context.save_for_backward(rows)
        return there(x, rows)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        return None, None, context.back(grad, *context.saved_tensors), None
