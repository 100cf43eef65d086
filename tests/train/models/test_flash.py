"""The calls to flash-attn: on a GPU to its kernels, elsewhere to a slow statement of what its two functions promise."""

import sys
from importlib import metadata
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from composer_ext import ComposerExtError
from composer_ext.train.models import flash
from tests.train.models.small import GROUPED, gradients, mpt, tokens, with_documents

CASES = {
    "plain": {},
    "grouped, rotary": GROUPED | {"rope": True, "qk_ln": True, "softmax_scale": 0.9},
    "alibi, documents": {"alibi": True, "alibi_bias_max": 3, "attn_uses_sequence_id": True},
    "window, cap": {"sliding_window_size": 1, "attn_logit_softcapping": 0.5},
}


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


def assert_same_as_sdpa(keys, device):
    batch = {key: value.to(device) for key, value in with_documents(tokens()).items()}
    results = []
    for implementation in ("flash", "torch"):
        model = mpt(attn_config=keys | {"attn_impl": implementation}).to(device)
        assert model.describe()["attention"].startswith("flash-attn") == (implementation == "flash")
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch)["loss"]
        results.append(torch.cat([value.flatten() for value in gradients(model, loss).values()]))
    assert 0 < (results[0] - results[1]).norm() / results[1].norm() < 0.04


@pytest.mark.parametrize("case", CASES)
def test_the_arguments_mean_what_sdpa_computes(case, monkeypatch):
    stand_in = SimpleNamespace(flash_attn_func=attention, flash_attn_varlen_func=packed_attention)
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    monkeypatch.setattr(flash, "obstacle", lambda device, width: None)
    assert_same_as_sdpa(CASES[case], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_compute_what_sdpa_does(case):
    pytest.importorskip("flash_attn", reason="flash-attn is not installed")
    assert_same_as_sdpa(CASES[case], "cuda")


@pytest.mark.parametrize(
    ("version", "width", "capability", "reason"),
    [("2.6.3", 64, (9, 0), "older than 2.7"), ("2.8.3", 320, (9, 0), "up to 256"), ("2.8.3", 64, (7, 5), "Ampere")],
)
def test_where_it_cannot_run_the_reason_is_given(version, width, capability, reason, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert reason in flash.obstacle.__wrapped__(torch.device("cuda"), width)


def test_a_broken_install_is_an_error_not_a_slower_run(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "2.8.3")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ComposerExtError, match="attn_impl=torch"):
        flash.obstacle.__wrapped__(torch.device("cuda"), 64)


def test_document_boundaries_come_in_few_shapes():
    found = [flash.document_starts(torch.arange(120).view(2, 60) // length) for length in range(1, 61)]
    assert {len(starts) for starts in found} == {33, 65, 129}
    assert found[49].tolist() == [0, 50, 60, 100] + [120] * 29
