"""The count benchmark against sums done by hand. It runs as a command: tests never import benchmarks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
TOKENS, WIDTH = 8 * 2048, 2560
WEIGHTS = 12 * WIDTH**2
HIDDEN = 2 * TOKENS * WIDTH  # Bytes of one bf16 tensor of hidden states.
FLOPS = 6 * TOKENS * WEIGHTS
# Reads and writes, in tensors of that size, of an eager MPT block that keeps its activations.
PASSES = {
    "norms": 2 * 2,
    "GELU": 2 * 4,
    "residuals, forward and backward": 4 * 3,
    "GELU's backward": 3 * 4,
    "norms' backward, in two kernels": 2 * (3 + 2),
    "bias gradients": 3 + 1 + 4 + 1,
    "joining the gradients of q, k and v": 2 * 3,
}


def count(*words, model="mpt-3b"):
    command = [sys.executable, "-m", "benchmarks.counts", "--json", model, "ours", *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "ComposerExtWarning" not in done.stderr, done.stderr
    return {" ".join(row["row"][3:]): row for row in map(json.loads, done.stdout.splitlines())}


def test_eager_blocks():
    rows = count("kept", "none,te", "bf16,tensorwise")
    plain, unfused, fused = rows["none bf16 default"], rows["te tensorwise unfused"], rows["te tensorwise default"]
    assert (plain["flops"], plain["casts"]) == ({"bf16": FLOPS}, 0)
    assert plain["bytes"] == pytest.approx(sum(PASSES.values()) * HIDDEN, rel=1e-3)
    # Four layers cast their inputs, output gradients and weights. Each value is read for the amax, read again,
    # and written in FP8 by rows and by columns: six bytes, in four launches.
    values = TOKENS * WIDTH * ((1 + 1 + 1 + 4) + (3 + 1 + 4 + 1)) + WEIGHTS
    assert (unfused["flops"], unfused["casts"]) == ({"fp8": FLOPS}, 12)
    assert unfused["bytes"] == pytest.approx(plain["bytes"] + 6 * values, rel=1e-3)
    assert unfused["launches"] == plain["launches"] + 4 * 12
    assert fused["flops"] == unfused["flops"]
    assert fused["bytes"] < unfused["bytes"]


def test_a_compiled_recompute_leaves_out_the_last_matmul():
    (row,) = count("checkpointed", "none", "--options", "{compile: true}").values()
    assert row["flops"] == {"bf16": FLOPS + 2 * TOKENS * (WEIGHTS - 4 * WIDTH**2)}
    # However well it fuses, GELU runs twice and its backward once, each between two matmuls.
    assert (2 * PASSES["GELU"] + PASSES["GELU's backward"]) * HIDDEN < row["bytes"] < 2 * sum(PASSES.values()) * HIDDEN


def test_a_hugging_face_block():
    (row,) = count("kept", "none", model="llama3-8b").values()
    weights = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert (row["flops"], row["casts"]) == ({"bf16": 6 * 8192 * weights}, 0)
