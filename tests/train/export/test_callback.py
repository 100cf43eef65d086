"""`hf_checkpointer` on one rank. test_logits.py has it on two."""

import shutil
from pathlib import Path

import pytest
import torch

from composer_ext.cli.trials.rehearse import rehearse
from tests.expect import raises, refuses
from tests.s3 import s3, s3_server  # noqa: F401
from tests.train.export.runs import assert_same_logits, config_for, export, load, train


def callback(keys=""):
    return f"callbacks.hf_checkpointer={{save_folder: 'runs/{{run_name}}', save_interval: 2ba, {keys}}}"


def test_it_exports_on_its_interval_and_at_the_end_and_changes_no_result():
    logits = train(callback(), "max_duration=3ba")
    assert sorted(it.name for it in Path("runs/quickstart/huggingface").iterdir()) == ["ba2", "ba3"]
    assert_same_logits(load("runs/quickstart/huggingface/ba3"), logits)
    assert torch.equal(logits, train("max_duration=3ba", "save_folder=saved"))

    train(callback("huggingface_folder_name: last"), "load_path=saved/latest-rank0.pt", "only_hf_checkpoint=true")
    assert_same_logits(load("runs/quickstart/huggingface/last"), logits)


def test_a_finished_run_writes_its_last_export_only_if_that_is_missing():
    settings, last = (callback(), "max_duration=1ba", "save_folder=saved", "autoresume=true"), Path("runs/quickstart")
    logits = train(*settings)
    shutil.rmtree(last)
    train(*settings)
    last /= "huggingface/ba1"
    assert_same_logits(load(last), logits)
    (last / "config.json").write_text("edited")
    train(*settings)
    assert (last / "config.json").read_text() == "edited"


def test_with_ema_it_exports_the_average_as_a_checkpoint_has_it():
    ema = "algorithms.ema={smoothing: 0.5, half_life: null, update_interval: 1ba}"
    unsaved = train(ema, callback(), "max_duration=3ba")
    assert torch.equal(unsaved, train(ema, "max_duration=3ba"))
    train(ema, "max_duration=3ba", "save_folder=saved")
    export("saved", "out")
    during, after = (Path(it, "model.safetensors").read_bytes() for it in ("runs/quickstart/huggingface/ba3", "out"))
    assert during == after


def test_a_failed_export_comes_after_the_checkpoint():
    Path("runs/quickstart/huggingface/ba2/notes").mkdir(parents=True)
    with raises("export-exists"):
        train(callback("overwrite: false"), "save_folder=saved")
    assert Path("saved/ep0-ba2-rank0.pt").exists()


def test_what_would_stop_an_export_stops_the_run_before_it_trains():
    saving = ("save_folder=saved", "save_interval=1ba")
    with raises("export-mpt-unsupported", naming="qk_ln"):
        train(callback(), "model.attn_config.qk_ln=true", *saving)
    Path("runs").touch()
    with raises("export-failed", naming="runs"):
        train(callback(), *saving)
    assert not list(Path("saved").glob("*.pt"))


@pytest.mark.parametrize(
    ("override", "key"),
    [
        (callback("precision: int8"), "callbacks.hf_checkpointer.precision"),
        (callback("huggingface_folder_name: 'ba{btach}'"), "callbacks.hf_checkpointer.huggingface_folder_name"),
        (callback("mlflow_registered_model_name: mine"), "callbacks.hf_checkpointer.mlflow_registered_model_name"),
        (callback("overwite: true"), "callbacks.hf_checkpointer.overwite"),
        ("only_hf_checkpoint=true", "only_hf_checkpoint"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_yaml(override, key):
    with refuses(key):
        config_for(override)


@pytest.mark.slow
def test_it_exports_to_an_object_store(s3):  # noqa: F811
    to_store = callback().replace("runs/{run_name}", f"{s3.url}/run")
    train(to_store, "seed=1")
    s3.requests.clear()
    logits = train(to_store)
    uploads = [Path(path).name for method, path in s3.requests if method == "PUT"]
    assert uploads[1] == uploads[-1] == "config.json"  # The old export is marked as broken until the new is whole.
    Path("out").mkdir()
    for key in s3.keys():  # noqa: SIM118
        if key.startswith("run/huggingface/ba2/"):
            s3.client.download_file(s3.name, key, f"out/{Path(key).name}")
    assert_same_logits(load("out"), logits)
    with raises("export-exists"):
        train(to_store, "callbacks.hf_checkpointer.overwrite=false")


def test_a_rehearsal_exports_nothing():
    config = config_for(callback(), "only_hf_checkpoint=true", fp8=True)
    outcome, *_ = rehearse(config, config.fp8_ckpt)
    assert outcome.message.startswith("The rehearsal trained") and not Path("runs").exists()
