import json
from pkgutil import resolve_name

import pytest
from packaging.version import Version

from composer_ext.cli.comparison import run as compare
from composer_ext.cli.comparison.process import Measurement, measure_apart
from composer_ext.cli.comparison.steps import measure
from composer_ext.cli.main import main
from composer_ext.environment.facts import Device, Facts, Package, Torch
from composer_ext.environment.isolation import Outcome, Raised
from composer_ext.train.config.load import load_config
from composer_ext.train.models import attention_choice
from tests.expect import raises

TINY = ["model.d_model=32", "max_seq_len=16", "global_train_batch_size=4", "device_train_microbatch_size=2"]
NO_FP8 = ["algorithms.fp8_ckpt.fp8.backend=none", "eval_loader=null"]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["compare", *arguments])
    return exit.value.code, *capsys.readouterr()


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_comparison_leaves_only_its_plot(in_an_empty_folder, tmp_path, capsys, monkeypatch):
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
        *("tokens_per_second", "spread", "tflops", "mfu", "peak_bytes", "loss_gap", "losses", "attention"),
    ]
    assert len(plain["losses"]) == 4
    assert plain["losses"] == plain_kept["losses"] != fp8["losses"] == fp8_kept["losses"]
    assert 0 < abs(fp8["loss_gap"]) < 0.05
    assert fp8["tokens_per_second"] is None
    flops_per_token = plain["tflops"] * 1e12 / plain["tokens_per_second"]
    assert flops_per_token == pytest.approx(6 * found["parameters"], rel=0.1)
    assert found["best"].startswith("fp32")


def test_running_out_of_memory_is_a_row(in_an_empty_folder, capsys):
    sizes = ["model.vocab_size=1000000000", "model.d_model=65536"]  # 238 TiB.
    code, out, _ = run(capsys, "quickstart", *TINY, *sizes, "--only", "fp32")
    assert code == 1
    assert "│ out of memory │" in out


def test_a_fault_of_the_yaml_stops_it_early(in_an_empty_folder, monkeypatch):
    calls = []
    monkeypatch.setattr(compare, "measure_apart", lambda *_: calls.append(1) or Measurement("failed", "No data."))
    with raises("compare-failed", naming="No data."):
        compare.compare("quickstart", steps=3)
    assert len(calls) == 2


def test_variants_past_the_time_are_not_run(in_an_empty_folder):
    assert {row.status for row in compare.compare("quickstart", steps=3, seconds=0).variants} == {"not run"}


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        (["seed=1"], "composer-ext compare quickstart"),
        (["quickstart", "missing.yaml"], "missing.yaml"),
        (["quickstart", "--only", "fp8"], "emulated-rowwise+ckpt"),
        (["quickstart", "--plot", "nowhere/a.png"], "nowhere"),
        (["quickstart", "--plot", "a.txt"], ".svg"),
    ],
)
def test_wrong_usage(in_an_empty_folder, capsys, arguments, naming):
    code, _, err = run(capsys, *arguments)
    assert code == 2
    assert naming in err


@pytest.fixture
def on_an_h100(monkeypatch):
    """The real choice of kernels and the real configs, with made-up times."""
    packages = {"torch": Package(Version("2.7.0")), "torchao": Package(Version("0.11.0"))}
    facts = Facts(packages, frozenset(packages), Torch("12.6"), (Device("H100", (9, 0)),), driver="570.1")
    machine = attention_choice.Machine(9, "2.8.3", torch_accepts=("cudnn", "flash"))

    def measured(config, *_):
        seconds = {"torch": 1.25, "flash": 1.2}.get(config.model.attn_config.attn_impl, 1)
        return Measurement("ok", "", [4.0] * 4, [seconds] * 2, 1000, 1e12, 2**30, 10**9, 8)

    def in_this_process(function, *arguments, **_):
        return Outcome([[resolve_name(function)(*arguments)]], Raised(""))

    monkeypatch.setattr(compare, "_facts", lambda: facts)
    monkeypatch.setattr(attention_choice, "this_machine", lambda needs: machine)
    monkeypatch.setattr(compare, "call_in_child", in_this_process)
    monkeypatch.setattr(compare, "measure_apart", measured)


def test_each_attention_kernel_is_measured(on_an_h100):
    found = compare.compare("mpt-1b", ["algorithms.fp8_ckpt.fp8.backend=torchao"], steps=4, first=["nothing", "att*"])
    assert [(row.name, row.backend, round(row.tokens_per_second)) for row in found.variants[:3]] == [
        ("attention-torch-sdpa", "torchao", 800),
        ("attention-flash-attn-2", "torchao", 833),
        ("attention-cudnn", "torchao", 1000),
    ]
    assert found.best == "bf16+ckpt"
    assert found.advice.endswith("model.attn_config.attn_impl=cudnn")


def test_kernels_that_cannot_be_listed_are_a_note(on_an_h100, monkeypatch):
    monkeypatch.setattr(compare, "call_in_child", lambda *_, **__: Outcome([[]], Raised("no such library")))
    found = compare.compare("mpt-1b", steps=4)
    assert not any(row.attention for row in found.variants)
    assert any("no such library" in note for note in found.notes)


@pytest.mark.slow
def test_the_kernels_can_be_listed_in_a_child():
    facts = Facts({}, frozenset(), Torch("12.6"), (Device("H100", (9, 0)),))
    kernels, notes = compare._attention_kernels(load_config("quickstart"), facts)
    assert (list(kernels), notes) == (["torch SDPA"], [])


def test_a_variant_that_overruns_is_ended():
    config = load_config("quickstart", [*TINY, *NO_FP8, "max_duration=1000000ba"])
    assert measure_apart(config, 10**6, 1, False, 1) == Measurement("not run", "It did not finish in 1 s.")


@pytest.mark.slow
def test_two_sharded_ranks_measure_what_one_does(in_an_empty_folder):
    config = load_config("quickstart", [*TINY, *NO_FP8, "fsdp_config.sharding_strategy=FULL_SHARD"])
    one, two = measure(config, 3), measure_apart(config, 3, 2, False, 600)
    assert two.status == "ok", two.message
    assert two.losses == pytest.approx(one.losses, abs=1e-4)
    assert (two.parameters, two.tokens_per_step) == (one.parameters, one.tokens_per_step)
    assert two.flops_per_step == one.flops_per_step / 2
