"""Which files a loader reads. Each file's text is its own name."""

import os

import pytest

from tests.expect import raises, warns
from tests.train.data.loaders import all_ids, loader, numbered_mds

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")


@pytest.fixture
def folder(tmp_path):
    def write(names):
        for name in names.split():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f'{{"text": "{name}"}}' if name.endswith(".jsonl") else name)
        return tmp_path

    return write


def read(local, split=None):
    return bytes(all_ids(local, split=split)).decode().replace("\0", " ").strip()


@pytest.mark.parametrize(
    ("train", "val", "neither"),
    [
        ("train.txt train2.txt", "val.txt val2.txt", ""),
        ("train1.txt train2.txt", "val1.txt", ""),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("c4-train.00000-of-00002.jsonl c4-train.00001-of-00002.jsonl", "c4-validation.00000-of-00001.jsonl", ""),
        ("books_train.txt web_train.txt", "news_dev.txt", ""),
        ("TinyStories-train.txt", "TinyStories-valid.txt", ""),
        ("TrainData.txt", "ValData.txt", ""),
        ("TRAIN.TXT", "VALID.TXT", ""),
        ("training/a.txt", "validation/a.txt", "testing/a.txt"),
        ("de/train.txt en/train.txt", "de/val.txt en/val.txt", ""),
        ("data/train/test.txt", "data/val/train.txt", ""),
        ("train/a.txt train/test.txt train2/a.txt", "val/a.txt", ""),
        ("x_train_test/train.txt", "x_train_test/val.txt", ""),
        ("train.txt", "eval.txt", "test.txt"),
    ],
)
def test_the_usual_names_of_splits(folder, capsys, train, val, neither):
    local = folder(f"{train} {val} {neither}")
    assert (read(local, "train"), read(local, "val")) == (train, val)
    said = capsys.readouterr().err
    assert all(name in said for name in f"{train} {val} {neither}".split())


def test_a_split_of_the_users_own_naming(folder):
    local = folder("v1/a.txt v12/a.txt wiki.de.txt wiki.en.txt denmark.txt train.txt train2.txt")
    assert [read(local, split) for split in ("v1", "de", "train.txt")] == ["v1/a.txt", "wiki.de.txt", "train.txt"]


@pytest.mark.parametrize(
    ("names", "split", "expected", "unread"),
    [
        ("train.txt val.txt extra.txt", "train", "train.txt", "extra.txt"),
        ("train.txt train_small.txt", "train", "train.txt", "train_small.txt"),
        ("train.txt train2.parquet", "train", "train.txt", "train2.parquet"),
        ("train/a.txt raw/train.txt", "train", "train/a.txt", "raw"),
        ("train/a.txt train/test.csv", "train", "train/a.txt", "test.csv"),
        ("val.txt dev.txt", "val", "val.txt", "dev.txt"),
        ("a.train.txt a.val.txt README.txt LICENSE.txt vocab.txt", "train", "a.train.txt", "vocab.txt"),
    ],
)
def test_a_file_of_no_split_is_named(folder, names, split, expected, unread):
    with warns("files-unused", naming=unread):
        assert read(folder(names), split) == expected


@pytest.mark.parametrize(
    ("names", "split", "id", "naming"),
    [
        ("corpus.txt corpus_val.txt", "train", "data-ambiguous", "corpus_val.txt"),
        ("train.txt valid.txt dev.txt", "val", "data-ambiguous", "dev.txt"),
        ("train.txt train.valid.txt", "train", "data-ambiguous", "train.valid.txt"),
        ("a_train.txt a_train_val.txt", "val", "data-ambiguous", "a_train_val.txt"),
        ("wiki.train.txt wiki.test.txt", "val", "split-missing", "wiki.test.txt"),
        ("wiki.valid.txt wiki.test.txt", "train", "split-missing", "wiki.valid.txt"),
    ],
)
def test_unclear_names_stop_the_run(folder, names, split, id, naming):
    with raises(id, naming):
        loader(folder(names), split=split)


@pytest.mark.parametrize(
    "names", ["a.txt the_great_train_robbery.txt", "contest.txt devon.txt évaluer.txt", "train1.txt train2.txt"]
)
def test_a_folder_without_splits_is_still_divided(folder, names):
    local = folder(names)
    loader(local, split="train")
    parts = all_ids(local, split="train") + all_ids(local, split="val")
    assert bytes(parts).decode() == names.replace(" ", "\0") + "\0"


@pytest.mark.parametrize(("names", "split"), [("a.txt b.txt my_test.txt", "train"), ("train.txt my_test.txt", None)])
def test_training_on_what_looks_held_out_gets_a_warning(folder, names, split):
    with warns("held-out-trained", naming="my_test.txt"):
        loader(folder(names), split=split)


def test_links_that_lead_back_are_not_followed(folder):
    local = folder("train/b.txt train/m/n.txt val/c.txt")
    for name, target in {"a": ".", "z": ".", "up": "..", "again": "m", "m/back": "..", "self": "self"}.items():
        (local / "train" / name).symlink_to(target)
    with warns("files-unused", naming="train/up"):
        assert read(local, "train") == "train/m/n.txt train/b.txt"


def test_each_folder_is_entered_once_however_many_links_lead_to_it(folder):
    local = folder("40/a.txt")
    for level in range(40):
        (local / str(level)).mkdir()
        for name in "ab":
            (local / str(level) / name).symlink_to(local / str(level + 1))
    assert read(local / "10") == "40/a.txt"


def test_an_empty_file_is_named(folder):
    ((local := folder("a.txt")) / "b.jsonl").touch()
    with warns("files-empty", naming="b.jsonl"):
        assert read(local) == "a.txt"


def test_a_pipe_is_not_waited_for(folder):
    os.mkfifo((local := folder("a.txt")) / "b.txt")
    with warns("files-unused", naming="b.txt"):
        assert read(local) == "a.txt"


def test_shards_that_no_index_lists_are_named(tmp_path):
    numbered_mds(tmp_path / "train", 4, compression="zstd")
    numbered_mds(tmp_path / "val", 4)
    for _ in range(2):  # The second time, the shard is unpacked and has a lock file.
        loader(tmp_path, split="train")
    numbered_mds(tmp_path / "train" / "more", 4)
    numbered_mds(tmp_path / "train2", 4)
    with warns("files-unused", naming="train/more/shard.00000.mds, train2"):
        loader(tmp_path, split="train")
