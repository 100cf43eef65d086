import json

import pytest
import yaml

from composer_ext.cli.main import main
from composer_ext.core.options import Options
from tests.planner.runs import FSDP, SMALL, llama
from tests.published_models import overrides_for

SHARDED = [*SMALL, FSDP, "global_train_batch_size=32", "model.n_layers=3", "--gpu", "h100", "--world-size", "4"]


def plan(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as exit:
        main(["plan", "quickstart", *arguments])
    output = capsys.readouterr()
    assert exit.value.code == status, output.err
    return output


def test_pasting_the_printed_plan_gives_the_same_peak(capsys, tmp_path):
    out = plan(capsys, *SHARDED, "--budget", "3MiB", "--verbose", "--plot", str(tmp_path / "plan.svg")).out
    assert all(word in out for word in ("no checkpointing", "full checkpointing", "optimizer state", "blocks.2"))
    assert all("estimate" in line for line in out.partition("By module")[0].splitlines() if " ms " in line)
    assert "(estimate)" in (tmp_path / "plan.svg").read_text()

    settings = yaml.safe_load(out.partition("In the YAML:")[2])["algorithms"]["fp8_ckpt"]
    assert settings["checkpoint"]["targets"] not in ("all", "none")
    pasted = f"algorithms.fp8_ckpt={json.dumps(settings)}"
    result = json.loads(plan(capsys, *SHARDED, pasted, "--budget", "3MiB", "--json").out)
    assert Options(**result["fp8_ckpt"]) == Options(**settings)
    assert f"{result['peak_bytes'] / 2**20:.1f} MiB" in next(line for line in out.splitlines() if "Predicted" in line)
    assert result["peak_bytes"] + result["reserve_bytes"] <= result["budget_bytes"] == 3 * 2**20
    assert 0 < result["recompute_fraction"] < result["full_checkpointing"]["recompute_fraction"]
    assert result["solve_seconds"] > 0
    assert not result["no_checkpointing"]["fits"]


def test_a_hugging_face_model_on_te_with_no_gpu_named(capsys, tmp_path):
    output = plan(capsys, *SMALL, *llama(tmp_path), "algorithms.fp8_ckpt.fp8.backend=te", "--json")
    assert "[gpu-assumed]" in output.err
    assert json.loads(output.out)["fp8_ckpt"]["checkpoint"] == {"targets": "none"}


@pytest.mark.slow
def test_the_shipped_mixture_is_planned(capsys, tmp_path):
    """Two of its 48 blocks. benchmarks/planner_large.py plans them all."""
    shallow = [*overrides_for("qwen3-30b-a3b", tmp_path), "model.config_overrides.num_hidden_layers=2"]
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "qwen3-30b-a3b", *shallow, "--gpu", "h100", "--world-size", "16", "--json"])
    result = json.loads(capsys.readouterr().out)
    experts, vocabulary = 2 * 128 * 3 * 2048 * 768, 2 * 151936 * 2048
    assert result["fits"]
    assert result["bytes_by_kind"]["parameters"] == pytest.approx(4 * (experts + vocabulary) / 16, rel=0.03)


def test_the_largest_microbatch(capsys):
    arguments = [*SMALL, "model.n_layers=2", "global_train_batch_size=4", "--budget", "2.75MiB", "--json"]
    size = json.loads(plan(capsys, *arguments, "--microbatch", "largest").out)["device_train_microbatch_size"]
    assert 1 < size < 4
    assert "[over-budget]" in plan(capsys, *arguments, f"device_train_microbatch_size={size + 1}", status=1).err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--budget", "70"], 2, "[size-invalid]"),
        (["algorithms.fp8_ckpt.budget=70"], 1, "fp8_ckpt.budget"),
        (["--gpu", "h1000"], 2, "[gpu-unknown]"),
        (["--plot", "plan.docx"], 2, ".png"),
        (["--world-size", "3"], 1, "global_train_batch_size"),
        (["algorithms.fp8_ckpt.fp8.fallback=null", "--gpu", "a100"], 1, "[backend-needs-fp8-gpu]"),
    ],
)
def test_mistakes(capsys, arguments, status, words):
    assert words in plan(capsys, *arguments, status=status).err
