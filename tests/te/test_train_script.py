"""The shipped MPT-3B, shrunk, through the real train script."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.te.conftest import RECIPES
from tests.te_harness import CALLS

ROOT = Path(__file__).parents[2]
SHRUNK = [
    *("model.d_model=64", "model.n_heads=2", "model.n_layers=3", "model.vocab_size=320", "max_seq_len=32"),
    *("global_train_batch_size=4", "device_train_microbatch_size=2", "max_duration=3ba", "scheduler.t_warmup=1ba"),
    *("eval_loader=null", "algorithms.fp8_ckpt.check=false", f"algorithms.fp8_ckpt.fp8.recipe={RECIPES[-1]}"),
]


def test_mpt_3b_trains_fused_and_recomputes_nothing_where_memory_is_ample(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", str(ROOT / "yamls/mpt-3b.yaml"), *SHRUNK])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(ROOT / "scripts/train.py"), run_name="__main__")
    output = capsys.readouterr().err
    assert not end.value.code, output
    assert "3 of 3 blocks: norm_1 + attn.Wqkv" in output and "3 of 3 blocks: norm_2 + ffn " in output
    assert "Not fused" not in output and "predicted peak" in output
    # 3 blocks of 4 layers, in 3 steps of 2 microbatches: one matmul forward and two backward.
    assert CALLS["fp8_gemm"] == 3 * 4 * 3 * 2 * 3
