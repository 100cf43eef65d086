"""`check` on whether a run fits."""

import re
import shlex

import pytest

from composer_ext.cli.trials.run_checks import CheckRequest, run_checks
from composer_ext.environment import gpus
from composer_ext.planner import bounds, machine
from composer_ext.train.preflight import memory
from composer_ext.train.preflight.startup import start_here
from tests.planner.runs import EMULATED, FSDP, SMALL, llama, planner_for, small, with_models

NO_FP8 = "algorithms.fp8_ckpt.fp8.backend=none"
SHORT = ["quickstart", *SMALL, "model.n_layers=2"]


@pytest.fixture
def free(monkeypatch):
    """Sets how many MiB an H100 has free."""
    return lambda size: monkeypatch.setattr(machine, "available_on", lambda gpu: int(size * 2**20))


def with_the_fix(check, arguments, fix):
    ranks, overrides = re.fullmatch(r"It fits (?:on (\d+) GPUs)?,? ?(?:with `(.*)`)?\.", fix).groups()
    return check(*arguments, *shlex.split(overrides or ""), *(["--world-size", ranks] if ranks else []))


def test_the_quick_bounds_settle_clear_cases_with_no_trace(check, monkeypatch):
    monkeypatch.setattr(memory, "Planner", None)
    status, found = check("mpt-3b", NO_FP8, "--gpu", "h100", "--world-size", 8)
    assert (status, found["gpu-memory"]["severity"]) == (0, "info")

    arguments = ["mpt-7b", NO_FP8, "model.n_layers=64", "max_seq_len=256", "algorithms.fp8_ckpt.budget=null"]
    arguments += ["device_train_microbatch_size=1", "--gpu", "l40s", "--world-size", 64]
    status, found = check(*arguments)
    assert (status, "gradients 48." in found["gpu-memory"]["message"]) == (1, True)
    assert found["gpu-memory"]["fix"] == "It fits with `algorithms.fp8_ckpt.budget=auto`."


@pytest.mark.parametrize(
    ("overrides", "size", "words"),
    [
        (["device_train_microbatch_size=8", "algorithms.fp8_ckpt=false"], 3, "device_train_microbatch_size="),
        pytest.param(["model.d_model=256", "max_seq_len=8"], 19, "GPUs", marks=pytest.mark.slow),
        pytest.param(
            ["max_seq_len=4096", "device_train_microbatch_size=1", FSDP, "--world-size", 2],
            13,
            "context_parallel_degree=2",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["microbatch", "ranks", "sequences"],
)
def test_the_settings_that_are_printed_fit(check, free, overrides, size, words):
    free(size)
    arguments = [*SHORT, *overrides, "--gpu", "h100"]
    status, found = check(*arguments)
    assert (status, words in found["gpu-memory"]["fix"]) == (1, True), found
    status, found = with_the_fix(check, arguments, found["gpu-memory"]["fix"])
    assert (status, found["gpu-memory"]["severity"]) == (0, "info")


def test_a_run_that_fits_only_without_the_reserve_gets_a_warning(check, free, monkeypatch):
    monkeypatch.setattr(memory, "_fix", lambda *_: "")
    free(1.05 * planner_for("model.n_layers=2", gpu="h100").without_a_plan("all").peak / 2**20)
    status, found = check(*SHORT, "--gpu", "h100")
    assert (status, found["gpu-memory"]["severity"]) == (0, "warning")


def test_memory_that_cannot_be_judged_is_said_to_be_unchecked(tmp_path):
    def about_memory(*overrides, gpu):
        _, findings = run_checks(CheckRequest([*SHORT, *overrides], gpu))
        return [finding.id for finding in findings if finding.id == "gpu-memory" or "Memory" in finding.message]

    model = llama(tmp_path)
    (tmp_path / "config.json").unlink()
    assert about_memory(*model, gpu="h100") == ["not-checked"]
    assert about_memory(gpu=None) == []


@pytest.mark.parametrize(
    "overrides",
    [
        ["LLAMA", FSDP, "max_seq_len=16"],
        pytest.param(["MIXTURE:mixtral", EMULATED, "max_seq_len=32"], marks=pytest.mark.slow),
        pytest.param(["model.d_model=512", "max_seq_len=4", FSDP], marks=pytest.mark.slow),
        pytest.param(["model.vocab_size=32768", "model.loss_fn=torch_crossentropy"], marks=pytest.mark.slow),
        pytest.param(["max_seq_len=1024", "model.attn_config.alibi=true", "precision=fp32"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_bounds_enclose_the_planners_peak(overrides, tmp_path):
    overrides = with_models(overrides, tmp_path)
    planner = planner_for("model.n_layers=2", "global_train_batch_size=16", *overrides, gpu="h100", world_size=2)
    for targets in ("all", "none"):
        options = planner.options.updated({"budget": None, "checkpoint": {"targets": targets}})
        assert bounds.at_least(planner.job).peak < planner.estimate(options).peak < bounds.at_most(planner.job, options)


def test_the_gpu_here_has_its_own_memory_not_the_tables(monkeypatch):
    device = type("Properties", (), {"name": "NVIDIA A100-SXM4-40GB", "total_memory": 39 * 2**30})
    monkeypatch.setattr(machine.torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(machine.torch.cuda, "get_device_properties", lambda index: device)
    assert machine.available_on(machine.gpu_here()) == 36 * 2**30 < machine.available_on(gpus.find_gpu("a100"))


@pytest.mark.parametrize(
    ("overrides", "left_out"),
    [
        (["MIXTURE:mixtral"], ("gate", "w1")),
        (["LLAMA", "model.peft_config={peft_type: LORA, r: 16}"], ("lora", "q_proj")),
    ],
    ids=["experts", "lora"],
)
def test_routers_single_experts_and_adapters_are_not_judged_as_fp8_layers(overrides, left_out, tmp_path):
    names = start_here(small(*with_models(overrides, tmp_path))).model.linears
    assert any(name.endswith(("experts", "q_proj.base_layer")) for name in names)
    assert not [name for name in names if name.endswith(left_out) or "lora" in name]
