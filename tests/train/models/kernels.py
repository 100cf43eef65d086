"""Slow statements of what the GPU's attention kernels promise, so that the calls to them can run on a CPU."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from composer_ext.train.models import attention as attention_module
from composer_ext.train.models import attention_choice
from composer_ext.train.models.attention_choice import Machine

H100 = Machine(9, "2.8.3", (), ("cudnn", "flash"))


def attention(q, k, v, *, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic):
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16
    assert causal and not dropout_p
    k, v = (part.repeat_interleave(q.shape[2] // k.shape[2], 2) for part in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * softmax_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    if alibi_slopes is not None:
        assert alibi_slopes.dtype == torch.float32
        scores = scores - alibi_slopes[:, None, None] * distance.abs()
    hidden = (distance < 0) | (distance > window_size[0] if window_size[0] >= 0 else False)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype), v)


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords):
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q.diff().max() <= min(max_seqlen_q, max_seqlen_k)
    spans = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([attention(q[None, span], k[None, span], v[None, span], **keywords)[0] for span in spans])


FLASH_ATTN = SimpleNamespace(
    __spec__=ModuleSpec("flash_attn", None),  # transformers looks for the package.
    flash_attn_func=attention,
    flash_attn_varlen_func=packed_attention,
    flash_attn_qkvpacked_func=lambda qkv, **keywords: attention(*qkv.unbind(2), **keywords),
    flash_attn_varlen_qkvpacked_func=lambda qkv, starts, longest, **keywords: packed_attention(
        *qkv.unbind(1), starts, starts, longest, longest, **keywords
    ),
)


def torchs_varlen(q, k, v, starts_q, starts_k, longest_q, longest_k, dropout, causal, debug, *, scale, **window):
    assert not debug and window.get("window_size_right", 0) == 0
    options = {"softcap": 0, "alibi_slopes": None, "deterministic": False, "dropout_p": dropout, "causal": causal}
    options |= {"window_size": (window.get("window_size_left", -1), 0), "softmax_scale": scale}
    return (packed_attention(q, k, v, starts_q, starts_k, longest_q, longest_k, **options),)


class KernelsOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._flash_attention_forward:
            return torchs_varlen(*args, **kwargs)
        if function is not torch.ops.aten._scaled_dot_product_cudnn_attention:
            return function(*args, **(kwargs or {}))
        *parts, bias, keeps_statistics, dropout, causal = args
        assert bias is None and keeps_statistics
        options = {"window_size": (-1, -1), "softcap": 0, "alibi_slopes": None, "deterministic": False}
        parts = (part.transpose(1, 2) for part in parts)
        mixed = attention(*parts, dropout_p=dropout, softmax_scale=kwargs["scale"], causal=causal, **options)
        return (mixed.transpose(1, 2),)


def on_machine(monkeypatch, machine=H100):
    """Models that are built from now on choose for `machine`."""
    monkeypatch.setattr(attention_choice, "this_machine", lambda needs: machine)
    monkeypatch.setattr(attention_choice, "activate_later_flash", lambda name: None)
    monkeypatch.setitem(sys.modules, "flash_attn", FLASH_ATTN)


@contextmanager
def as_on_a_gpu(monkeypatch):
    """Models run their chosen kernels here, in bf16. Gives the set of those that they ran."""
    ran = set()
    with monkeypatch.context() as patch, KernelsOnCpu(), torch.autocast("cpu", torch.bfloat16):
        patch.setattr(attention_module, "kernel_for", lambda chosen, *batch: ran.add(chosen) or chosen)
        yield ran
