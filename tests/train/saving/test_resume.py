"""Saving and loading through the real train path."""

import os
import resource
import shutil
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from composer import Callback, callbacks
from composer.loggers import LoggerDestination

from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.run import run
from composer_ext.train.saving import saver
from composer_ext.train.saving.folder import publish
from composer_ext.train.saving.start import find_start
from composer_ext.train.saving.writing import Writers
from tests.expect import raises
from tests.parallel.jobs import DROPOUT, gap, on_ranks, settings, train

SHARDED = {"state_dict_type": "sharded"}
BACKGROUND = {"save_in_background": True}
ADAMW = {"name": "decoupled_adamw", "lr": 1e-3, "eps": 1e-3}
PLAIN_SGD = {"name": "decoupled_sgdw", "lr": 0.1}


def saved(folder, batches, **keys):
    keys = {"save_interval": "1ba", "autoresume": True, "save_folder": str(folder), **keys}
    return settings(max_duration=f"{batches}ba", **keys)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".records")


def broken_and_resumed(folder, keys):
    train(saved(folder, 2, **keys))
    return train(saved(folder, 3, **keys))


class WritesLate(Callback):
    """Batch 1's checkpoint is written only once batch 2 has changed the state."""

    def __init__(self):
        self.trained_on = threading.Event()

    def batch_end(self, state, logger):
        if state.timestamp.batch == 2:
            self.trained_on.set()

    def write(self, *arguments, write=Writers.write):
        assert self.trained_on.wait(60), "Training waited for the save."
        return write(*arguments)


def resumed_late(folder, keys):
    late = WritesLate()
    with patch.object(Writers, "write", lambda *arguments: late.write(*arguments)):
        train(saved(folder, 2, **keys), [late])
    [first] = folder.glob("*b*1*")
    return train(settings(load_path=str(first), **keys | {"save_in_background": False}))


def with_no_network(yaml):
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="no-such-interface"):
        return train(yaml)


class DiskFills(Callback):
    """After the first save, this rank can write no file over 4 KiB."""

    def __init__(self, rank):
        self.rank, self.limits = rank, resource.getrlimit(resource.RLIMIT_FSIZE)

    def batch_end(self, state, logger):
        if state.timestamp.batch != 2:
            return
        next(it for it in state.callbacks if isinstance(it, saver.CheckpointSaver)).finish(state, logger)
        if state.seed - state.rank_zero_seed == self.rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, self.limits[1]))

    def close(self, state, logger):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)


def disk_fills(folder, rank, keys):
    yaml = saved(folder, 3, save_num_checkpoints_to_keep=1, **keys)
    with raises("save-failed") as error:
        train(yaml, [DiskFills(rank)])
    return str(error.value), names(folder), train(yaml)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def one_rank(root):
    """In a process of its own, since a limit on file size would hit pytest's files too."""
    jobs = {
        "from one": saved(root / "from one", 2, fsdp_config=SHARDED, optimizer=ADAMW),
        "one layer": saved(root / "one layer", 1, model={"n_layers": 1}),
        "disk": (disk_fills, root / "full disk", 0, {}),
    }
    return on_ranks(1, jobs)


@pytest.fixture(scope="module")
def two_ranks(root, one_rank):
    exact = {
        "full": {"fsdp_config": {}, "model": DROPOUT, "optimizer": ADAMW},
        "sharded": {"fsdp_config": {**SHARDED, "sharded_ckpt_prefix_dir": "b{batch}"}, "model": DROPOUT},
        "replicas": {"fsdp_config": {**SHARDED, "sharding_strategy": "NO_SHARD"}, "model": DROPOUT},
        "stateless": {"fsdp_config": {}, "optimizer": PLAIN_SGD},
    }
    later = {name: {**exact[name], **BACKGROUND} for name in ("full", "sharded", "replicas")}
    jobs = {("unbroken", name): settings(**keys) for name, keys in exact.items()}
    jobs |= {("resumed", name): (broken_and_resumed, root / name, keys) for name, keys in exact.items()}
    jobs |= {("background", name): (resumed_late, root / f"late {name}", keys) for name, keys in later.items()}
    jobs |= {
        "to one": saved(root / "to one", 2, fsdp_config=SHARDED, optimizer=ADAMW),
        "from one": saved(root / "from one", 3, fsdp_config=SHARDED, optimizer=ADAMW),
        "sharded into full": saved(
            root / "converted", 3, fsdp_config={}, optimizer=ADAMW, load_path=str(root / "to one" / "ep0-ba2")
        ),
        "full into sharded": settings(
            **{**exact["full"], "fsdp_config": SHARDED}, load_path=str(root / "full" / "ep0-ba2-rank{rank}.pt")
        ),
        "missing weights": settings(
            fsdp_config={}, load_path=str(root / "one layer" / "latest-rank0.pt"), load_weights_only=True
        ),
        "disk": (disk_fills, root / "disk", 1, {"fsdp_config": SHARDED}),
        "disk, in the background": (disk_fills, root / "later", 1, {"fsdp_config": SHARDED, **BACKGROUND}),
        "plain": settings(fsdp_config=SHARDED),
        "no gloo": (with_no_network, saved(root / "no gloo", 1, fsdp_config=SHARDED, **BACKGROUND)),
    }
    return on_ranks(2, jobs)


@pytest.mark.parametrize("name", ["full", "sharded", "replicas", "stateless"])
def test_a_resumed_run_is_the_unbroken_run(two_ranks, name):
    assert gap(two_ranks["resumed", name], two_ranks["unbroken", name]) == 0


@pytest.mark.parametrize("name", ["full", "sharded", "replicas"])
def test_a_background_save_holds_the_state_of_its_own_batch(two_ranks, name):
    assert gap(two_ranks["background", name], two_ranks["unbroken", name]) == 0


def test_background_saves_that_cannot_connect_say_so(two_ranks):
    assert two_ranks["no gloo"].id == "gloo-unreachable"


def test_a_failed_background_save_stops_the_run_before_the_next_save(tmp_path, monkeypatch):
    class Batches(Callback):
        def batch_end(self, state, logger):
            self.done = int(state.timestamp.batch)
            time.sleep(0.05 if self.done > 20 else 0)

    def write(*_):
        raise OSError("The disk has gone away.")

    monkeypatch.setattr(Writers, "write", write)
    small = {"global_train_batch_size": 2, "model": {"n_layers": 1}}
    with raises("save-failed", naming="ep0-ba20"):
        train(saved(tmp_path, 40, save_interval="20ba", **small, **BACKGROUND), [batches := Batches()])
    assert batches.done < 40 and names(tmp_path) == []


def test_sharded_checkpoints_take_the_name_given(two_ranks, root):
    assert names(root / "sharded") == ["b1", "b2", "b3", "latest-sharded-rank0"]
    assert names(root / "replicas" / "ep0-ba3") == [".metadata", "__0_0.distcp"]


def test_a_sharded_checkpoint_resumes_at_another_world_size(two_ranks, root):
    unbroken = train(settings(optimizer=ADAMW))
    assert gap(two_ranks["from one"], unbroken) < 1e-5
    assert gap(train(saved(root / "to one", 3, fsdp_config=SHARDED, optimizer=ADAMW)), unbroken) < 1e-5
    assert gap(two_ranks["sharded into full"], unbroken) < 1e-5
    assert (root / "converted" / "ep0-ba3-rank0.pt").is_file()


def test_a_full_checkpoint_loads_into_a_run_that_saves_shards(two_ranks):
    assert gap(two_ranks["full into sharded"], two_ranks["unbroken", "full"]) == 0


def test_a_strict_load_under_fsdp_notices_missing_weights(two_ranks):
    error = two_ranks["missing weights"]
    assert error.id == "checkpoint-mismatch" and "model.transformer.blocks.1." in error.cause


@pytest.mark.parametrize("checkpoint", ["to one/ep0-ba2", "full/latest-rank0.pt"])
@pytest.mark.parametrize(
    ("model", "id", "naming"),
    [({"n_layers": 1}, "checkpoint-mismatch", "blocks.1."), ({"d_model": 16}, "checkpoint-load", "16")],
)
def test_another_models_checkpoint_is_refused(two_ranks, root, checkpoint, model, id, naming):
    with raises(id, naming):
        train(settings(model=model, fsdp_config=SHARDED, optimizer=ADAMW, load_path=str(root / checkpoint)))


@pytest.mark.parametrize("size", [0, 1000])
def test_a_truncated_checkpoint_is_refused(one_rank, root, tmp_path, size):
    (tmp_path / "cut.pt").write_bytes((root / "one layer" / "latest-rank0.pt").read_bytes()[:size])
    with raises("checkpoint-load"):
        train(settings(load_path=str(tmp_path / "cut.pt")))


def test_a_sharded_checkpoint_needs_sharding(two_ranks, root):
    with raises("checkpoint-sharded", naming="ep0-ba2"):
        train(settings(load_path=str(root / "to one" / "ep0-ba2")))


@pytest.mark.parametrize("job", ["disk", "disk, in the background"])
def test_a_full_disk_on_one_rank_leaves_the_last_sharded_checkpoint(two_ranks, job):
    message, left, resumed = two_ranks[job]
    assert "rank 1" in message
    assert left == ["ep0-ba1", "latest-sharded-rank0"]
    assert gap(resumed, two_ranks["plain"]) == 0


def test_a_full_disk_leaves_the_last_full_checkpoint(one_rank):
    message, left, resumed = one_rank["disk"]
    assert "File too large" in message
    assert left == ["ep0-ba1-rank0.pt", "latest-rank0.pt"]
    assert gap(resumed, train(settings())) == 0


@pytest.mark.parametrize("epoch", [2, 3], ids=["on an epoch's last batch", "within an epoch"])
def test_dropout_goes_on_where_it_stopped(tmp_path, epoch):
    keys = {"model": DROPOUT, "train_subset_num_batches": epoch}
    assert gap(broken_and_resumed(tmp_path, keys), train(settings(**keys))) == 0


def test_rotation_goes_on_across_a_restart(tmp_path):
    broken_and_resumed(tmp_path, {"save_num_checkpoints_to_keep": 2})
    assert names(tmp_path) == ["ep0-ba2-rank0.pt", "ep0-ba3-rank0.pt", "latest-rank0.pt"]


def test_rotation_spares_the_run_that_a_first_release_checkpoint_started_from(tmp_path, monkeypatch):
    train(saved(tmp_path, 1, run_name="first"))
    with monkeypatch.context() as first_release:  # It kept the loaded list of checkpoints, and wrote no records.
        first_release.setattr(saver.CheckpointSaver, "after_load", lambda *_: None)
        train(saved(tmp_path, 2, autoresume=False, load_path=str(tmp_path / "ep0-ba1-rank0.pt")))
    shutil.rmtree(tmp_path / ".records")
    train(saved(tmp_path, 3, save_num_checkpoints_to_keep=1))
    assert names(tmp_path) == ["ep0-ba1-rank0.pt", "ep0-ba3-rank0.pt", "latest-rank0.pt"]


def test_rotation_never_deletes_another_runs_checkpoint(tmp_path):
    keep = {"save_num_checkpoints_to_keep": 1}
    train(saved(tmp_path / "a", 1, **keep))
    shutil.copytree(tmp_path / "a", tmp_path / "copy", symlinks=True)
    train(saved(tmp_path / "copy", 2, **keep))
    branch = {"save_filename": "b{batch}.pt", "save_latest_filename": "b", **keep}
    broken_and_resumed(tmp_path / "a", {**branch, "load_path": str(tmp_path / "a" / "ep0-ba1-rank0.pt")})
    assert names(tmp_path / "a") == ["b", "b3.pt", "ep0-ba1-rank0.pt", "latest-rank0.pt"]


def test_one_name_for_every_checkpoint_survives_rotation(tmp_path):
    train(saved(tmp_path, 2, save_filename="{run_name}.pt", save_num_checkpoints_to_keep=1))
    assert torch.load(tmp_path / "tiny.pt", weights_only=False)["state"]["timestamp"]["Timestamp"]["batch"] == 2


@pytest.mark.parametrize("earlier", ["ep0-ba2-rank0.pt", "ep0-ba2"])
def test_an_earlier_runs_checkpoints_are_not_overwritten(tmp_path, earlier):
    (tmp_path / earlier).touch()
    with raises("checkpoint-exists"):
        train(saved(tmp_path, 1))
    train(saved(tmp_path, 1, save_overwrite=True))


def test_a_diverged_run_does_not_replace_the_latest(tmp_path):
    class Diverges(Callback):
        def batch_checkpoint(self, state, logger):
            if state.timestamp.batch == 2:
                next(state.model.parameters()).data[0] = float("nan")

    with raises("not-finite", naming="batch 2"):
        train(saved(tmp_path, 3, save_num_checkpoints_to_keep=1), [Diverges()])
    assert names(tmp_path) == ["ep0-ba1-rank0.pt", "latest-rank0.pt"]


def test_loggers_that_store_files_get_the_checkpoint_and_its_link(tmp_path):
    class Store(LoggerDestination):
        files = {}

        def can_upload_files(self):
            return True

        def upload_file(self, state, remote_file_name, file_path, *, overwrite):
            self.files[remote_file_name] = Path(file_path).read_bytes()

    trainer = build_trainer(parse_config(saved(tmp_path, 1)))
    trainer.logger.destinations += (Store(),)
    trainer.fit()
    trainer.close()
    name = "ep0-ba1-rank0.pt"
    assert Store.files == {name: (tmp_path / name).read_bytes(), "latest-rank0.pt.symlink": name.encode()}


def test_composers_own_saver_can_be_made_to_save_now(tmp_path):
    trainer = run(parse_config(saved(tmp_path, 1, only_composer_checkpoint=True, save_num_checkpoints_to_keep=0)))
    [theirs] = (callback for callback in trainer.state.callbacks if type(callback) is callbacks.CheckpointSaver)
    assert [*theirs.all_saved_checkpoints_to_timestamp] == [str(tmp_path / "ep0-ba0-rank0.pt")]


def test_a_databricks_volume_is_left_to_composers_saver():
    config = parse_config(settings(save_folder="dbfs:/Volumes/runs", autoresume=True))
    start = find_start(config, ExitStack(), ExitStack())
    assert start.saver is None and start.keywords["autoresume"]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"max_duration": "1ba"}, "ep0-ba1-rank0.pt"),
        ({"max_duration": "1ep", "save_interval": "1ep", "train_subset_num_batches": 1}, "ep1-ba1-rank0.pt"),
        ({"only_composer_checkpoint": True}, "ep0-ba0-rank0.pt"),
    ],
    ids=["after a batch", "after an epoch", "without training"],
)
def test_every_save_is_atomic_whatever_composer_calls_its_own_method(tmp_path, monkeypatch, keys, name):
    published = []
    monkeypatch.setattr(saver, "publish", lambda *arguments: published.append(publish(*arguments)))
    monkeypatch.delattr(callbacks.CheckpointSaver, "_save_checkpoint")
    run(parse_config(saved(tmp_path, 1) | keys))
    assert len(published) == 1
    assert names(tmp_path) == [name, "latest-rank0.pt"]
