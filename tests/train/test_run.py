"""Runs from a config, in this process."""

import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from composer.callbacks import CheckpointSaver

from composer_ext.callbacks.divergence import StopOnDivergence
from composer_ext.train.build import build_trainer
from composer_ext.train.components import build_scheduler
from composer_ext.train.config.components import CLASSES, signatures
from composer_ext.train.config.load import load_config
from composer_ext.train.run import run
from tests.expect import raises, warns
from tests.train.data.loaders import write_mds
from tests.train.small import NO_FP8, logged, small

LOSS = "loss/train/total"
SAVING = ["save_folder=my runs/{run_name}", "save_interval=2ba"]


def weights(trainer):
    return torch.cat([parameter.flatten() for parameter in trainer.state.model.parameters()])


def test_a_run_reports_briefly(capsys):
    trainer = run(small("loggers=[inmemory]", "max_duration=20ba"))
    output = capsys.readouterr().err
    lines = re.findall(r"batch +(\d+)  loss (\S+)", output)
    losses = logged(trainer, LOSS)
    assert [(int(batch), loss) for batch, loss in lines] == [(n, f"{losses[n - 1]:.3f}") for n in (1, *range(2, 21, 2))]
    assert losses[0] == pytest.approx(math.log(256), abs=0.1)
    assert re.search(r"eval at batch 20: LanguageCrossEntropy \d", output)
    assert "Trained to batch 20, 1,280 tokens" in output
    assert len(output.splitlines()) < 40


def test_a_file_with_llm_foundrys_keys_runs_once_fp8_ckpt_is_added(capsys):
    added = ["algorithms=[fp8_ckpt]", "algorithms.fp8_ckpt.fp8.fallback=emulated", "variables.data_local=builtin"]
    with warns("fallback"):
        trainer = run(load_config(Path(__file__).with_name("foundry_style.yaml"), added))
    clipping, fp8_ckpt = trainer.state.algorithms
    assert clipping.clipping_threshold == 1.0
    assert fp8_ckpt.options.checkpoint.reentrant and len(fp8_ckpt.applied.layers) == 8
    output = capsys.readouterr().err
    assert output.count(f"Train {LOSS}") == 4
    assert output.count("Eval metrics/eval/LanguageCrossEntropy") == 2
    assert "throughput/tokens_per_sec" in output


@pytest.mark.parametrize("overrides", [[], [NO_FP8]], ids=["fp8_ckpt", "plain"])
def test_a_cpu_runs_in_fp32_and_says_so(overrides, capsys):
    trainer = run(small("precision=amp_fp16", "max_duration=1ba", *overrides))
    assert trainer.state.precision.value == "fp32"
    assert "in fp32" in capsys.readouterr().err


def test_the_seed_decides_the_run():
    first, again, other = (weights(run(small(f"seed={seed}"))) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_batch_with_no_token_to_predict_does_not_stop_the_run(tmp_path):
    texts = ["Some words.", "", "", "a"] + ["", "b", "", ""] + ["More words."] * 4
    write_mds(tmp_path / "rows", [{"text": text} for text in texts], {"text": "str"})
    data = ["train_loader.dataset=null", f"train_loader.dataset={{local: {tmp_path / 'rows'}}}", "eval_loader=null"]
    with warns("rows-not-packed"):
        trainer = run(small("loggers=[inmemory]", "max_duration=3ba", *data))
    first, empty, last = logged(trainer, LOSS)
    assert (first, empty, last) == (pytest.approx(math.log(256), abs=0.3), 0, pytest.approx(first, abs=0.3))
    assert logged(trainer, "grad_norm")[1] == 0 and weights(trainer).isfinite().all()


def test_save_resume_and_a_run_that_is_already_done(capsys):
    unbroken = run(small(*SAVING, "autoresume=true"))
    resumed = run(small("load_path=my runs/quickstart/ep0-ba2-rank0.pt"))
    assert "Resuming after batch 2." in capsys.readouterr().err
    assert torch.equal(weights(unbroken), weights(resumed))
    done = run(small(*SAVING, "autoresume=true"))
    assert "Nothing to train" in capsys.readouterr().err
    assert torch.equal(weights(unbroken), weights(done))


def test_only_composer_checkpoint_saves_and_does_not_train():
    trainer = run(small(*SAVING, "only_composer_checkpoint=true"))
    assert trainer.state.timestamp.batch == 0
    assert Path("my runs/quickstart/ep0-ba0-rank0.pt").is_file()


def test_eval_first_and_labelled_loaders():
    loaders = [f"{{label: {label}, dataset: {{local: builtin, split: val}}}}" for label in "ab"]
    trainer = run(small("loggers=[inmemory]", "eval_first=true", f"eval_loader=[{', '.join(loaders)}]"))
    for label in "ab":
        before, after = logged(trainer, f"metrics/eval/{label}/LanguageCrossEntropy")
        assert after < before


@pytest.mark.parametrize(("interval", "count"), [("0", 0), ("3ba", 2), ("0.5dur", 2), ("64tok", 4), ("1h", 1)])
def test_eval_interval(interval, count):
    trainer = run(small(NO_FP8, "loggers=[inmemory]", f"eval_interval={interval}"))
    assert len(trainer.logger.destinations[0].data.get("metrics/eval/LanguageCrossEntropy", [])) == count


def test_a_diverged_run_stops_and_is_not_saved():
    diverging = ["optimizer.name=decoupled_sgdw", "optimizer.betas=null", "optimizer.lr=1e30", "scheduler.t_warmup=0ba"]
    with raises("not-finite", naming="batch 2"):
        run(small(*diverging, *SAVING))
    assert not list(Path().rglob("*.pt"))


def test_fp8_monitor_decides_about_a_diverged_run_when_it_is_there():
    trainer = run(small("callbacks.fp8_monitor.on_nonfinite=skip", "max_duration=1ba", "loggers=[inmemory]"))
    assert not any(isinstance(callback, StopOnDivergence) for callback in trainer.state.callbacks)


def test_fsdp_config_checkpoints_without_fp8_ckpt():
    def forward_calls(*overrides):
        trainer, calls = build_trainer(small(NO_FP8, "eval_loader=null", *overrides)), []
        trainer.state.model.model.transformer.blocks[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
        trainer.fit()
        return len(calls)

    assert forward_calls("fsdp_config.activation_checkpointing=true") == 2 * forward_calls() == 16


def test_keys_reach_the_trainer_the_loggers_and_cuda(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "garbage_collection_threshold:0.8")
    keys = ["max_split_size_mb=64", "cuda_load_lazy=true", "metadata.team=a", "train_subset_num_batches=3"]
    keys += ["accumulate_train_batch_on_tokens=false", "spin_dataloaders=false", "save_num_checkpoints_to_keep=2"]
    trainer = build_trainer(small("loggers=[inmemory]", *keys, *SAVING))
    settings = trainer.logger.destinations[0].hyperparameters
    (saver,) = (callback for callback in trainer.state.callbacks if isinstance(callback, CheckpointSaver))
    assert (settings["team"], settings["model"]["d_model"], settings["n_params"]) == ("a", 32, len(weights(trainer)))
    assert (trainer.state.dataloader_len, saver.num_checkpoints_to_keep) == (3, 2)
    assert not trainer.accumulate_train_batch_on_tokens and not trainer.spin_dataloaders
    assert os.environ["CUDA_MODULE_LOADING"] == "LAZY"
    allocator = "expandable_segments:True,max_split_size_mb:64,garbage_collection_threshold:0.8"
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == allocator


def test_the_profiler_writes_a_trace_with_torchs_operators_in_it():
    keywords = "schedule: {active: 1}, json_trace_handler: {folder: traces}, sys_prof_cpu: false"
    run(small(NO_FP8, f"profiler={{{keywords}, torch_prof_record_shapes: true}}"))
    events = json.loads(Path("traces/merged_trace.json").read_text())
    assert "aten::mm" in {event.get("name") for event in events}


@pytest.mark.parametrize(
    ("overrides", "id"),
    [
        (["device_train_microbatch_size=auto"], "auto-microbatch-on-cpu"),
        (["model.vocab_size=2048", "variables.data_local=text.txt"], "vocabulary-unused"),
        (["icl_seq_len=4"], "key-unused"),
    ],
)
def test_warnings(overrides, id):
    Path("text.txt").write_text("A line of text.\n" * 1000)
    with warns(id):
        build_trainer(small(*overrides))


@pytest.mark.parametrize(
    ("overrides", "id", "naming"),
    [
        (["scheduler.t_max=2ba"], "trainer-setup", "2ba"),
        (["callbacks.speed_monitor.time_unit=weeks"], "settings", "callbacks.speed_monitor"),
        (["load_path=nowhere.pt"], "trainer-setup", "nowhere.pt"),
    ],
)
def test_what_only_composer_finds_is_still_our_error(overrides, id, naming):
    with raises(id, naming):
        build_trainer(small(*overrides))


def test_every_scheduler_builds_and_never_exceeds_the_peak_rate():
    required = {"t_warmup": "1ba", "t_0": "2ba", "gamma": 0.5, "milestones": "[2ba]", "power": 2, "step_size": "2ba"}
    required["t_decay"] = "1ba"
    state = run(small(NO_FP8, "max_duration=3ba")).state
    for name, signature in signatures()["scheduler"].items():
        keywords = [f"scheduler.{key}={required[key]}" for key in signature["required"]]
        scheduler = build_scheduler(small("scheduler=null", f"scheduler.name={name}", *keywords))
        assert 0 <= scheduler(state) <= 1


KEYWORDS = {
    "ema": "{half_life: 2ba}",
    "gradient_clipping": "{clipping_type: value, clipping_threshold: 1e-9}",
    "swa": "{swa_start: 0.25dur, swa_end: 0.75dur, update_interval: 1ba}",
    "layer_freezing": "{freeze_start: 0.0}",
}


@pytest.mark.parametrize("name", sorted(CLASSES["algorithms"].keys() - {"low_precision_layernorm"}))
def test_each_of_composers_algorithms_changes_the_run(name):
    def outcome(*overrides):
        trainer = run(small("loggers=[inmemory]", "train_subset_num_batches=2", "max_duration=6ba", *overrides))
        return logged(trainer, "metrics/eval/LanguageCrossEntropy")[-1]

    changed = outcome(f"algorithms.{name}={KEYWORDS.get(name, '{}')}")
    assert math.isfinite(changed) and changed != outcome()


@pytest.mark.parametrize("monitor", ["LanguageCrossEntropy", "LanguagePerplexity"])
def test_a_stopper_can_watch_each_metric_that_the_schema_offers(monitor):
    stopper = f"callbacks.threshold_stopper={{monitor: {monitor}, dataloader_label: eval, threshold: 1e9, comp: lt}}"
    assert run(small(NO_FP8, stopper, "eval_interval=2ba")).state.timestamp.batch == 2


def test_low_precision_layernorm_says_that_it_needs_a_gpus_precision():
    with pytest.warns(Warning, match="only applies to AMP"):
        build_trainer(small("algorithms=[low_precision_layernorm]"))


def test_callbacks_and_loggers_by_name():
    names = "callbacks=[fp8_monitor, environment_check, lr_monitor, optimizer_monitor, nan_monitor]"
    trainer = run(small(names, "loggers=[inmemory, {file: {filename: log.txt}}]"))
    kinds = {type(callback).__name__ for callback in trainer.state.callbacks}
    assert {"FP8Monitor", "EnvironmentCheck", "LRMonitor", "OptimizerMonitor"} <= kinds
    assert LOSS in Path("log.txt").read_text()
