"""A run goes on from the newest whole checkpoint of its own, and takes or deletes no other."""

import json
import shutil
import zlib

import pytest
import torch.distributed

from composer_ext.train.config.load import parse_config
from composer_ext.train.saving import record
from composer_ext.train.saving.folder import record_path
from tests.expect import raises, refuses
from tests.parallel.jobs import gap, on_ranks, settings, train

KINDS = {"full": None, "sharded": {"state_dict_type": "sharded"}}


def saving(folder, batches, **keys):
    keys = {"save_folder": str(folder), "save_interval": "1ba", "autoresume": True, **keys}
    return settings(max_duration=f"{batches}ba", **keys)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def warned(result, id):
    return "".join(message for message in result.warnings if message.endswith(f"[{id}]"))


def last_file(checkpoint):
    return max(checkpoint.iterdir()) if checkpoint.is_dir() else checkpoint


def zero_4kb(checkpoint):
    with last_file(checkpoint).open("r+b") as file:
        file.seek(last_file(checkpoint).stat().st_size // 2)
        file.write(bytes(4096))


def cut_short(checkpoint):
    (checkpoint / ".metadata" if checkpoint.is_dir() else checkpoint).write_bytes(b"PK")


def delete(checkpoint):
    shutil.rmtree(checkpoint) if checkpoint.is_dir() else checkpoint.unlink()


@pytest.fixture(scope="module")
def unbroken():
    return train(settings())


@pytest.fixture(scope="module", params=KINDS)
def first_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    train(saving(folder, 2, fsdp_config=KINDS[request.param]))
    return folder, {"fsdp_config": KINDS[request.param]}


@pytest.fixture
def run(first_run, tmp_path):
    """A copy of a run of two batches: its folder, its newest checkpoint and its keys."""
    folder = shutil.copytree(first_run[0], tmp_path / "run", symlinks=True)
    return folder, next(folder.glob("ep0-ba2*")), first_run[1]


@pytest.mark.parametrize(("harm", "records"), [(zero_4kb, True), (delete, True), (cut_short, False), (delete, False)])
def test_a_lost_checkpoint_costs_only_its_batches(run, unbroken, harm, records):
    folder, newest, keys = run
    harm(newest)
    if not records:
        shutil.rmtree(folder / ".records")
    result = train(saving(folder, 3, save_overwrite=harm is delete, **keys))
    assert gap(result, unbroken) < 1e-6
    assert newest.name in warned(result, "resumed-from-earlier") and "ep0-ba1" in warned(result, "resumed-from-earlier")
    assert (folder / f"damaged-{newest.name}").exists() == (harm is not delete)


def damaged_on_ranks(folder, keys):
    train(saving(folder, 2, **keys))
    if torch.distributed.get_rank() == 0:
        zero_4kb(next(folder.glob("ep0-ba2*")))
    torch.distributed.barrier()
    return train(saving(folder, 3, **keys))


def compressed_on_ranks(folder):
    for batches in (2, 3):
        result = train(saving(folder, batches, save_filename="ba{batch}.pt.gz", fsdp_config={}))
    return result


def test_on_two_ranks(tmp_path):
    jobs = {kind: (damaged_on_ranks, tmp_path / kind, {"fsdp_config": {"state_dict_type": kind}}) for kind in KINDS}
    jobs |= {"another run": saving(tmp_path / "sharded", 4, run_name="other", fsdp_config=KINDS["sharded"])}
    results = on_ranks(2, {**jobs, "gz": (compressed_on_ranks, tmp_path / "gz"), "unbroken": settings(fsdp_config={})})
    assert [gap(results[name], results["unbroken"]) for name in (*KINDS, "gz")] == [0, 0, 0]
    assert "__1_0.distcp" in warned(results["sharded"], "resumed-from-earlier")
    assert warned(results["full"], "resumed-from-earlier")
    assert results["another run"].id == "checkpoint-of-another-run"


def test_with_no_whole_checkpoint_the_run_stops_and_changes_nothing(run):
    folder, newest, keys = run
    for checkpoint in folder.glob("ep0-*"):
        zero_4kb(checkpoint)
    before = contents(folder)
    for yaml in (saving(folder, 3, save_overwrite=True, **keys), settings(load_path=str(newest), **keys)):
        with raises("checkpoint-damaged", naming=newest.name):
            train(yaml)
    assert contents(folder) == before


@pytest.mark.parametrize("records", [True, False], ids=["recorded", "first release"])
def test_another_runs_checkpoints_are_neither_taken_nor_deleted(run, records):
    folder, _, keys = run
    if not records:
        shutil.rmtree(folder / ".records")
    before = contents(folder)
    with raises("checkpoint-of-another-run", naming="run_name: tiny"):
        train(saving(folder, 3, run_name="other", model={"n_heads": 4}, save_num_checkpoints_to_keep=1, **keys))
    assert contents(folder) == before


def test_weights_of_the_same_shapes_for_other_heads_are_refused(run):
    folder, newest, keys = run
    for yaml in (saving(folder, 3), settings(load_path=str(newest), load_weights_only=True)):
        with raises("checkpoint-mismatch", naming="n_heads 2 → 4"):
            train(yaml | keys | {"model": yaml["model"] | {"n_heads": 4}})


def test_a_run_whose_only_checkpoint_was_deleted_says_that_it_starts_again(tmp_path, unbroken):
    train(saving(tmp_path, 1))
    (tmp_path / "ep0-ba1-rank0.pt").unlink()
    result = train(saving(tmp_path, 3))
    assert gap(result, unbroken) == 0 and "ep0-ba1" in warned(result, "checkpoint-gone")


def test_a_folder_that_is_known_only_inside_the_trainer_resumes_too(tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr("composer_ext.train.saving.start.MLFLOW_IDS", ["run_name"])  # A stand-in that needs no MLflow.
    folder = tmp_path / "{run_name}"
    train(saving(folder, 2))
    zero_4kb(tmp_path / "tiny" / "ep0-ba2-rank0.pt")
    result = train(saving(folder, 3))
    assert gap(result, unbroken) == 0 and "ep0-ba1" in warned(result, "resumed-from-earlier")


def test_a_record_from_a_newer_release_is_refused(run):
    folder, newest, keys = run
    record_path(newest).write_text(json.dumps({"version": record.VERSION + 1}))
    with raises("newer-format"):
        train(saving(folder, 3, **keys))


def test_a_run_that_was_rolled_back_does_not_jump_to_its_abandoned_batches(tmp_path):
    train(saving(tmp_path, 4))
    again = {"save_overwrite": True, "optimizer": {"name": "decoupled_sgdw", "lr": 0.01, "momentum": 0.9}}
    train(saving(tmp_path, 3, autoresume=False, load_path=str(tmp_path / "ep0-ba1-rank0.pt"), **again))
    (tmp_path / "ep0-ba3-rank0.pt").unlink()
    assert "ep0-ba2" in warned(train(saving(tmp_path, 3, **again)), "resumed-from-earlier")


def test_a_name_without_numbers_is_not_taken_from_another_run(tmp_path):
    train(saving(tmp_path, 1, save_filename="model.pt"))
    with raises("checkpoint-exists", naming="model.pt"):
        train(saving(tmp_path, 1, save_filename="model.pt", run_name="other", autoresume=False))


@pytest.mark.parametrize(
    "name", ["ba{batch}.pt.gz", "ba{batch}.tar.gz", "t{total_wct}.pt", "c++ ({batch}) [{batch}].pt", "{batch}/w.pt"]
)
def test_any_name_resumes_and_rotates(tmp_path, unbroken, name):
    keys = {"save_filename": name, "save_num_checkpoints_to_keep": 1}
    train(saving(tmp_path, 2, **keys))
    if name.endswith(".gz"):  # So that the run's name is read from inside, as for the first release's.
        shutil.rmtree(tmp_path / ".records")
    assert gap(train(saving(tmp_path, 3, **keys)), unbroken) == 0
    newest = (tmp_path / "latest-rank0.pt").resolve()
    assert set(contents(tmp_path)) == {tmp_path / "latest-rank0.pt", newest, record_path(newest)}


@pytest.mark.parametrize(
    ("keys", "wrong"),
    [
        ({"save_filename": "latest-rank{rank}.pt"}, "save_filename"),
        ({"save_filename": "./latest-rank0.pt"}, "save_filename"),
        ({"save_filename": "{run_name}", "save_latest_filename": "tiny"}, "save_filename"),
        ({"save_filename": "{batch}.pt", "save_latest_filename": "0100.pt"}, "save_filename"),
        ({"save_filename": "last/{batch}.pt", "save_latest_filename": "last"}, "save_filename"),
        ({"fsdp_config": KINDS["sharded"], "save_latest_filename": "ep0-ba1"}, "fsdp_config.sharded_ckpt_prefix_dir"),
        ({"save_folder": "runs/{batch}"}, "save_folder"),
        ({"save_filename": "{batch}.pt.gz", "save_in_background": True}, "save_in_background"),
        ({"save_num_checkpoints_to_keep": 0, "save_in_background": True}, "save_in_background"),
        ({"save_folder": "~no-such-user/runs"}, "save_folder"),
        ({"load_path": "~no-such-user/a.pt"}, "load_path"),
        ({"save_folder": "dbfs:/Volumes/runs", "save_filename": "{total_wct}.pt"}, "save_filename"),
    ],
)
def test_a_name_that_cannot_work_is_refused_before_training(keys, wrong):
    with refuses(wrong):
        parse_config(saving("runs", 1, **keys))


def test_each_piece_of_a_large_file_has_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "PIECE_BYTES", piece := 2**21)
    (tmp_path / "file").write_bytes(content := bytes(range(251)) * 20_000)
    expected = [zlib.crc32(content[start : start + piece]) for start in (0, piece, 2 * piece)]
    assert record.fingerprint(tmp_path / "file") == {"size": len(content), "crc32": expected}
