"""A key that a newer torch adds is no reason to refuse a checkpoint. A missing weight or moment is."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from composer import Callback

from composer_ext.train.saving.migration import MigratingLoadPlanner
from tests.expect import raises
from tests.parallel.jobs import gap, settings, train

ADAMW = {"name": "decoupled_adamw", "lr": 1e-3, "eps": 1e-3}
FSDP = {"state_dict_type": "sharded"}
WEIGHT = "model.transformer.blocks.1.attn.Wqkv.weight"


class NewerTorch(Callback):
    def init(self, state, logger):
        state.optimizers[0].param_groups[0]["added_later"] = {"nested": 7}

    def after_load(self, state, logger):
        self.kept = state.optimizers[0].param_groups[0]["added_later"]


def checkpoint(folder, fsdp, **keys):
    saving = {"save_folder": str(folder), "save_latest_filename": "latest", "max_duration": "1ba"}
    train(settings(fsdp_config=fsdp, optimizer=ADAMW, **saving, **keys))
    return str(folder / "latest")


@pytest.mark.parametrize("by_callback", [False, True], ids=["load_path", "load_checkpoint"])
def test_new_attributes_keep_their_initial_values_and_the_run_is_the_unbroken_one(tmp_path, capsys, by_callback):
    keys, newer = {"fsdp_config": FSDP, "optimizer": ADAMW, "max_duration": "2ba"}, NewerTorch()
    loading = {"load_path": checkpoint(tmp_path, FSDP)}
    resumed = train(
        settings(**keys, **({"callbacks": {"load_checkpoint": loading}} if by_callback else loading)), [newer]
    )
    assert newer.kept == {"nested": 7}
    assert "param_groups.0.added_later.nested" in capsys.readouterr().err
    assert gap(resumed, train(settings(**keys))) == 0


@pytest.mark.parametrize("saved_as", [FSDP, None], ids=["sharded", "full"])
@pytest.mark.parametrize(
    ("lost", "id", "naming"),
    [
        (f"state/model/{WEIGHT}", "checkpoint-mismatch", WEIGHT),
        (f"state/optimizers/*/state/{WEIGHT}/exp_avg_sq", "checkpoint-load", "exp_avg_sq"),
    ],
    ids=["weight", "moment"],
)
def test_what_is_really_missing_is_refused(tmp_path, saved_as, lost, id, naming):
    path = checkpoint(tmp_path, saved_as, save_ignore_keys=[lost])
    with raises(id, naming):
        train(settings(fsdp_config=FSDP, optimizer=ADAMW, load_path=path))


def test_a_sharded_checkpoint_gives_the_weights_that_match_when_asked(tmp_path):
    path = checkpoint(tmp_path, FSDP, model={"n_layers": 1})
    loading = {"load_path": path, "load_weights_only": True, "load_strict_model_weights": False}
    still = {"optimizer": {"name": "decoupled_sgdw", "lr": 1e-30}, "max_duration": "1ba", "fsdp_config": FSDP}
    result, fresh = train(settings(**still, **loading)), train(settings(**still))
    assert any("[weights-not-loaded]" in message for message in result.warnings)
    first = WEIGHT.replace("blocks.1", "blocks.0")
    assert torch.equal(result.weights[WEIGHT], fresh.weights[WEIGHT])
    assert not torch.equal(result.weights[first], fresh.weights[first])


def nested(dotted, value):
    first, _, rest = dotted.partition(".")
    inner = nested(rest, value) if rest else value
    return [inner] if first == "0" else {first: inner}


def load(folder, saved, wanted):
    with warnings.catch_warnings(action="ignore"):  # torch's, that there is no process group.
        dcp.save({"state": saved}, checkpoint_id=folder)
        dcp.load({"state": wanted}, checkpoint_id=folder, planner=MigratingLoadPlanner(strict_weights=True))


@pytest.mark.parametrize(
    "owner",
    [
        *("schedulers.LambdaLR", "optimizers.AdamW.param_groups.0", "scaler.GradScaler"),
        *("train_metrics.Loss.state_dict", "eval_metrics.eval.Loss.state_dict", "metadata.composer_env_info"),
    ],
)
def test_each_kind_of_library_object_may_grow(tmp_path, owner):
    attributes = {"old": 0, "new": 2}
    load(tmp_path, nested(owner, {"old": 1}), nested(owner, attributes))
    assert attributes == {"old": 1, "new": 2}


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("model.old", "model.new"),
        ("optimizers.AdamW.state.weight.exp_avg", "optimizers.AdamW.state.weight.exp_avg_sq"),
        ("optimizers.SGD.param_groups.0.lr", "optimizers.AdamW.param_groups.0.lr"),
        ("schedulers.StepLR.last_epoch", "schedulers.LambdaLR.last_epoch"),
        ("timestamp.Timestamp.epoch", "timestamp.Timestamp.batch"),
        ("dataset_state.train.version", "dataset_state.train.sample_in_epoch"),
    ],
)
def test_nothing_else_may_be_missing(tmp_path, saved, wanted):
    with pytest.raises(dcp.CheckpointException, match=wanted):
        load(tmp_path, nested(saved, 1), nested(wanted, 0))
