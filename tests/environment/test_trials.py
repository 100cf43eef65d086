import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from composer_ext.cli.trials import run_checks, sample_data
from composer_ext.cli.trials.probe import probe
from composer_ext.cli.trials.rehearse import rehearse
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fp8.torchao import TorchaoLinear
from composer_ext.core.recompute.route import Router
from composer_ext.environment.findings import errors
from composer_ext.train.config.load import load_config
from composer_ext.train.models.block import Attention
from tests.environment.machines import only

FP8_CKPT = "algorithms.fp8_ckpt"
EMULATED = (f"{FP8_CKPT}.fp8.backend=emulated", f"{FP8_CKPT}.fp8.fallback=null")
SMALL = (*EMULATED, "model.d_model=64", "model.resid_pdrop=0.1", "max_seq_len=24")
PROBES = {"probe-run", "probe-fp8", "probe-accuracy", "probe-checkpoint", "probe-gradients"}


def trial(function, *overrides, yaml="quickstart"):
    config = load_config(yaml, overrides)
    return function(config, config.fp8_ckpt)


def failed(findings):
    return {finding.id for finding in errors(findings)}


@pytest.fixture
def llama(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8, "num_key_value_heads": 4}
    settings = {"model_type": "llama", "num_hidden_layers": 5, "vocab_size": 512, "pad_token_id": 511, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    return (*EMULATED, "model=null", f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {tmp_path}}}")


def test_the_probe_passes_on_a_healthy_backend(llama):
    compiled = (f"{FP8_CKPT}.compile={{backend: aot_eager}}", f"{FP8_CKPT}.fp8.exclude=[blocks.0.attn, down_proj]")
    for overrides, layers in ((llama, 14), ((*SMALL, *compiled), 6)):
        findings = trial(probe, *overrides)
        assert (errors(findings), {finding.id for finding in findings}) == ([], PROBES)
        assert f"active in {layers} of {layers} layers" in only("probe-fp8", findings).message
    assert "Compiled" in findings[-1].message
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_probe_sees_fp8_that_is_not_active(monkeypatch):
    monkeypatch.setattr(TorchaoLinear, "forward", torch.nn.Linear.forward)
    assert failed(trial(probe, *SMALL)) == {"probe-fp8"}


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_probe_sees_a_wrong_kernel(where, monkeypatch):
    def forward(layer, x, right=TorchaoLinear.forward):
        y = right(layer, x)
        return y + 0.2 * (y.detach() if where == "forward" else y - y.detach())

    monkeypatch.setattr(TorchaoLinear, "forward", forward)
    assert failed(trial(probe, *SMALL)) == {"probe-accuracy"}


def test_the_probe_sees_a_first_matmul_or_an_attention_that_raises(monkeypatch):
    def fail(*_):
        raise RuntimeError("cuBLAS Error: an unsupported value or parameter was passed")

    for owner, name in ((Attention, "forward"), (TorchaoLinear, "forward")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            (found,) = trial(probe, *SMALL)
        assert (found.id, found.severity, "cuBLAS Error" in found.message) == ("probe-run", "error", True)


def test_the_probe_sees_a_checkpoint_that_is_wrong_idle_or_cuts_the_graph(monkeypatch):
    def forgets_dropout(self, module, function, *tensors, reentrant, **_):
        return torch.utils.checkpoint.checkpoint(function, *tensors, use_reentrant=reentrant, preserve_rng_state=False)

    def cuts(self, module, function, *tensors, reentrant, right=Backend.checkpoint, **keywords):
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        return right(self, module, function, *inputs, reentrant=reentrant, **keywords)

    monkeypatch.setattr(Backend, "checkpoint", forgets_dropout)
    assert failed(trial(probe, *SMALL)) == {"probe-checkpoint"}
    monkeypatch.setattr(Backend, "checkpoint", cuts)
    assert failed(trial(probe, *SMALL)) == {"probe-checkpoint", "probe-gradients"}
    monkeypatch.setattr(Router, "route", lambda *_: None)
    assert "recomputed nothing" in errors(trial(probe, *SMALL))[0].message


@pytest.mark.slow
def test_the_probe_sees_a_checkpoint_that_is_wrong_only_when_compiled(monkeypatch):
    def drifts(self, module, *args, right=Router.route):
        right(self, module, *args)
        if self.compile_keywords is not None and self.options.targets == "all":
            next(iter(self.originals)).register_forward_hook(lambda _, __, output: output * 1.05)

    monkeypatch.setattr(Router, "route", drifts)
    compiled = (f"{FP8_CKPT}.compile={{backend: aot_eager}}", f"{FP8_CKPT}.fp8.backend=none")
    assert failed(trial(probe, *SMALL, *compiled)) == {"probe-checkpoint"}


def test_the_probe_does_not_pass_by_not_running(check):
    status, found = check("mpt-3b", "--probe")
    assert (status, found["probe-run"]["severity"]) == (1, "error")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["te", "torchao"])
def test_the_probe_passes_on_real_kernels(backend, check):
    status, found = check("mpt-1b", f"{FP8_CKPT}.fp8.backend={backend}", "--probe")
    assert (status, PROBES - found.keys()) == (0, set()), found


@pytest.mark.gpu
def test_the_probe_compiles_where_the_run_would_by_itself(llama):
    findings = trial(probe, *llama, f"{FP8_CKPT}.fp8.backend=te")
    assert any(finding.message.startswith("Compiled") for finding in findings)


def test_the_rehearsal_runs_real_data_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sample_data, "_BYTES_A_FILE", 2**11)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    for split in ("train", "val"):
        Path("data", split).mkdir(parents=True)
        Path("data", split, "a.jsonl").write_text('{"text": "one two two one one two"}\n' * 1000 + "never read")
    before = set(tmp_path.rglob("*"))
    overrides = ["variables.data_local=data", "tokenizer.name=.", "model.vocab_size=16", "save_folder=runs"]
    overrides += ["tokenizer.kwargs.eos_token='?'"]
    overrides += ["loggers={wandb: {project: x}, file: {}}", "callbacks=[oom_observer, lr_monitor]"]
    done, changes = trial(rehearse, *EMULATED, *overrides, f"{FP8_CKPT}.budget=70GiB", yaml="mpt-3b")
    assert done.message.startswith("The rehearsal trained 2 batches, evaluated, saved, resumed and trained 2 more")
    for change in (
        "blocks 32 → 2",
        "width 2560 → 256",
        "only the start of data",
        "no loggers, oom_observer",
        "no budget",
    ):
        assert change in changes.message
    assert set(tmp_path.rglob("*")) == before

    Path("data/val/a.jsonl").write_text('{"txet": "one"}\n' * 2000)
    found = only("rehearsal", trial(rehearse, *EMULATED, *overrides, yaml="mpt-3b"))
    assert (found.severity, f" {tmp_path}/data/val/a.jsonl, line 1" in found.message) == ("error", True)


def test_the_rehearsal_unpacks_no_shard_in_the_users_folder(tmp_path):
    from streaming import MDSWriter

    with MDSWriter(out=str(tmp_path / "train"), columns={"tokens": "ndarray:int32"}, compression="zstd") as writer:
        for row in np.arange(16 * 128, dtype=np.int32).reshape(16, 128) % 256:
            writer.write({"tokens": row})
    before = set(tmp_path.rglob("*"))
    findings = trial(rehearse, *SMALL, f"variables.data_local={tmp_path}", "eval_loader=null")
    assert errors(findings) == []
    assert f"Rows of {tmp_path}/train have 128 tokens" in only("rehearsal-note", findings).message
    assert set(tmp_path.rglob("*")) == before


def test_the_rehearsal_keeps_the_blocks_that_a_setting_names(llama):
    done, changes = trial(rehearse, *llama, f"{FP8_CKPT}.checkpoint.targets=range-3-5", f"{FP8_CKPT}.fp8.start=9ba")
    assert done.severity == "info", done
    assert all(change in changes.message for change in ("blocks 5 → 5", "width 128 → 32", "FP8 on throughout"))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.vocab_size=64", "failed to set up"),
        ("scheduler.t_max=10ba", "t_max"),
        ("save_ignore_keys=[state/timestamp*]", "failed to resume"),
    ],
)
def test_the_rehearsal_fails_where_the_run_would(override, words):
    found = only("rehearsal", trial(rehearse, *SMALL, override))
    assert (found.severity, words in found.message) == ("error", True), found


def test_a_backend_that_is_not_here_is_rehearsed_emulated(check, monkeypatch):
    monkeypatch.setattr(run_checks, "run_trial", lambda name, config, options, hide_te: rehearse(config, options))
    delayed = ["precision_config={amax_history_len: 4}", "model.vocab_size=256", "model.n_heads=160"]
    status, found = check("mpt-3b", *delayed, "--rehearse", "--gpu", "h100")
    assert (status, found["rehearsal"]["severity"]) == (1, "info")
    assert "emulated (tensorwise) in place of te (delayed)" in found["rehearsal-changes"]["message"]


def test_the_rehearsal_keeps_a_recipe_that_emulation_has(check, monkeypatch):
    rehearsed = []
    monkeypatch.setattr(run_checks, "run_trial", lambda name, config, options, hide_te: rehearsed.append(options) or [])
    for recipe in ("mxfp8", "blockwise"):
        check("mpt-125m", f"{FP8_CKPT}.fp8.recipe={recipe}", "--rehearse")
    assert [(it.fp8.backend, it.fp8.recipe) for it in rehearsed] == [("emulated", "mxfp8"), ("emulated", "tensorwise")]


def test_a_trial_that_aborts_is_a_finding(site, check):
    site.module("composer/__init__.py", "import os; os.abort()")
    status, found = check("quickstart", "--rehearse")
    assert (status, "was killed (Aborted)" in found["rehearsal"]["message"]) == (1, True)


@pytest.mark.slow
def test_both_trials_run_in_children_beside_a_broken_te_and_write_nothing_at_home(site, check, tmp_path, monkeypatch):
    site.te("raise RuntimeError('broken')")
    (tmp_path / "text.txt").write_text("some words " * 4000)
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("COMPOSER_EXT_CACHE")
    status, found = check("quickstart", f"variables.data_local={tmp_path / 'text.txt'}", "--probe", "--rehearse")
    assert (status, found.keys()) == (0, {"fallback", "te-import", "rehearsal", "rehearsal-changes", *PROBES})
    assert not list(home.iterdir())
