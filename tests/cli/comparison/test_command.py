import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from composer_ext.cli.comparison import run as compare
from composer_ext.cli.comparison.process import Measurement, measure_apart
from composer_ext.cli.comparison.steps import measure
from composer_ext.cli.main import main
from composer_ext.train.config.load import load_config

ROOT = Path(__file__).parents[3]
TINY = ["model.d_model=32", "max_seq_len=16", "global_train_batch_size=4", "device_train_microbatch_size=2"]
NO_FP8 = ["algorithms.fp8_ckpt.fp8.backend=none", "eval_loader=null"]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["compare", *arguments])
    return exit.value.code, *capsys.readouterr()


@pytest.fixture
def on_a_cpu(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the variants of a machine with no GPU")
    monkeypatch.chdir(tmp_path)


def test_a_comparison_leaves_only_its_plot(on_a_cpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(compare, "measure_apart", lambda config, steps, *_: measure(config, steps))
    users_own = ["save_folder=saved", "save_interval=1ba", "autoresume=true", "loggers.file.filename=log.txt"]
    only = ["--only", "fp32*", "--only", "emulated-tensorwise*"]
    code, out, err = run(capsys, "quickstart", *TINY, *users_own, "--steps", "4", *only, "--json")
    assert code == 0, err
    assert [path.name for path in tmp_path.iterdir()] == ["compare.png"]
    (found,) = json.loads(out)["comparisons"]
    assert list(found) == ["yaml", "device", "world_size", "parameters", "variants", "best", "advice", "notes"]
    plain, plain_kept, fp8, fp8_kept = found["variants"]
    assert list(plain) == [
        *("name", "backend", "recipe", "checkpointing", "overrides", "status", "message", "microbatch"),
        *("tokens_per_second", "spread", "tflops", "mfu", "peak_bytes", "loss_gap", "losses"),
    ]
    assert len(plain["losses"]) == 4
    assert plain["losses"] == plain_kept["losses"] != fp8["losses"] == fp8_kept["losses"]
    assert 0 < abs(fp8["loss_gap"]) < 0.05
    assert fp8["tokens_per_second"] is None
    flops_per_token = plain["tflops"] * 1e12 / plain["tokens_per_second"]
    assert flops_per_token == pytest.approx(6 * found["parameters"], rel=0.1)
    assert found["best"].startswith("fp32")


def test_running_out_of_memory_is_a_row(on_a_cpu, capsys):
    # No machine has this much address space, so the allocation fails at once.
    code, out, _ = run(capsys, "quickstart", *TINY, f"model.vocab_size={2**50}", "--only", "fp32")
    assert code == 1
    assert "│ out of memory │" in out


def test_a_fault_of_the_yaml_stops_it_early(on_a_cpu, capsys, monkeypatch):
    calls = []
    monkeypatch.setattr(compare, "measure_apart", lambda *_: calls.append(1) or Measurement("failed", "No data."))
    code, _, err = run(capsys, "quickstart")
    assert (code, len(calls)) == (1, 2)
    assert "No data." in err


def test_variants_past_the_time_are_not_run(on_a_cpu):
    assert {row.status for row in compare.compare("quickstart", steps=3, seconds=0).variants} == {"not run"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["seed=1"], "needs a YAML"),
        (["quickstart", "missing.yaml"], "no YAML file"),
        (["quickstart", "--only", "fp8"], "emulated-rowwise+ckpt"),
        (["quickstart", "--plot", "nowhere/a.png"], "can't be written"),
        (["quickstart", "--plot", "a.txt"], ".png, .svg or .pdf"),
    ],
)
def test_wrong_usage(on_a_cpu, capsys, arguments, words):
    code, _, err = run(capsys, *arguments)
    assert code == 2
    assert words in err


def test_a_variant_that_overruns_is_ended():
    config = load_config("quickstart", [*TINY, *NO_FP8, "max_duration=1000000ba"])
    assert measure_apart(config, 10**6, 1, False, 1) == Measurement("not run", "It did not finish in 1 s.")


@pytest.mark.slow
def test_two_sharded_ranks_measure_what_one_does(on_a_cpu):
    config = load_config("quickstart", [*TINY, *NO_FP8, "fsdp_config.sharding_strategy=FULL_SHARD"])
    one, two = measure(config, 3), measure_apart(config, 3, 2, False, 600)
    assert two.status == "ok", two.message
    assert two.losses == pytest.approx(one.losses, abs=1e-4)
    assert (two.parameters, two.tokens_per_step) == (one.parameters, one.tokens_per_step)
    assert two.flops_per_step == one.flops_per_step / 2


@pytest.mark.slow
def test_the_gpu_report_in_miniature(on_a_cpu, tmp_path):
    command = [sys.executable, ROOT / "scripts" / "gpu_report.py", "--miniature"]
    result = subprocess.run(command, capture_output=True, text=True)
    report = (tmp_path / "gpu-report.md").read_text(encoding="utf-8")
    assert result.returncode == 0, result.stderr + report
    assert "No figure below is a GPU result" in report
    assert "| skipped: needs a CUDA GPU" in report
    found = [json.loads(line) for line in report.splitlines() if line.startswith('{"yaml"')]
    assert [[row["status"] for row in each["variants"]] for each in found] == [["ok", "ok"]] * 2
