import multiprocessing
import os
import signal
import sys
from collections import Counter

import numpy as np
import pytest

from composer_ext.train.data import shards
from composer_ext.train.data.build import warn_if_not_held_out
from tests.expect import raises, warns
from tests.train.data.loaders import batches, loader, numbered_mds, numbered_text, numbers, rows, write_mds

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_local_shards_give_what_streaming_gives(tmp_path, compression):
    from streaming import LocalDataset

    numbered_mds(tmp_path / "train", 50, compression=compression)
    read = rows(loader(tmp_path, split="train"))
    assert len(list(tmp_path.glob("train/*.mds"))) > 2
    assert read == [row["tokens"].tolist() for row in LocalDataset(str(tmp_path), "train")]


def test_splits(tmp_path):
    numbered_mds(tmp_path / "train", 4)
    with raises("data-ambiguous"):
        loader(tmp_path)
    with raises("split-missing", naming="`val`"):
        loader(tmp_path, split="val")
    numbered_mds(tmp_path / "val", 4)
    warn_if_not_held_out(loader(tmp_path, split="train"), loader(tmp_path, split="val", train=False))
    with warns("eval-overlaps-training"):
        warn_if_not_held_out(loader(tmp_path, split="train"), loader(tmp_path / "train", train=False))


def test_older_tokens_stored_as_bytes(tmp_path):
    write_mds(tmp_path, [{"tokens": np.arange(8, dtype=np.int32).tobytes()}] * 2, {"tokens": "bytes"})
    assert rows(loader(tmp_path, token_encoding_type="int32")) == [list(range(8))] * 2
    with raises("token-beyond-vocabulary", naming="token_encoding_type"):
        rows(loader(tmp_path, length=4))


def test_rows_that_do_not_fit_are_cut_or_padded_with_a_warning(tmp_path):
    write_mds(tmp_path / "text", [{"text": "abc"}, {"text": "longer than eight"}], {"text": "str"})
    with warns("rows-not-packed"):
        assert list(map(bytes, rows(loader(tmp_path / "text")))) == [b"abc", b"longer t"]
    with warns("row-length-differs", naming="8 tokens"):
        assert rows(loader(numbered_mds(tmp_path / "tokens", 2), length=7)) == [list(b"0000000"), list(b"0000001")]


def test_other_columns_are_refused_and_never_unpickled(tmp_path):
    write_mds(tmp_path / "chat", [{"prompt": "a", "response": "b"}], {"prompt": "str", "response": "str"})
    with raises("data-columns", naming="prompt, response"):
        loader(tmp_path / "chat")
    with raises("shard-unreadable", naming="unsafe type"):
        loader(write_mds(tmp_path / "pickled", [{"tokens": [1, 2]}], {"tokens": "pkl"}))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_late_id_beyond_the_vocabulary(tmp_path, workers):
    write_mds(tmp_path, [{"tokens": np.full(8, value, np.int32)} for value in (1, 2, 3, 1000)])
    with raises("token-beyond-vocabulary", naming="1000"):
        batches(loader(tmp_path, outer={"num_workers": workers}))


def test_a_shard_that_is_cut_short_or_missing(tmp_path):
    shard = numbered_mds(tmp_path, 50) / "shard.00001.mds"
    os.truncate(shard, shard.stat().st_size - 4)
    with raises("shard-unreadable", naming="shard.00001.mds"):
        batches(loader(tmp_path))
    shard.unlink()
    with raises("shard-unreadable", naming="shard.00001.mds"):
        batches(loader(tmp_path))


@pytest.mark.parametrize(
    ("first", "second", "epoch_size", "expected"),
    [
        ({}, {}, None, (40, 20)),
        ({"proportion": 0.1}, {"proportion": 0.3}, None, (15, 45)),
        ({"proportion": 0.1}, {"proportion": 0.3}, "0.2k", (50, 150)),
        ({"choose": 7}, {"repeat": 2.5}, None, (7, 50)),
        ({}, {}, 30, (20, 10)),
    ],
)
def test_streams_mix_text_and_shards(tmp_path, first, second, epoch_size, expected):
    streams = {
        "text": {"local": str(numbered_text(tmp_path / "a.txt", 40)), **first},
        "shards": {"local": str(numbered_mds(tmp_path / "mds", 20, first=1000)), **second},
    }
    seen = numbers(rows(loader(streams=streams, epoch_size=epoch_size, shuffle=True, batch=1)))
    from_shards = Counter(number >= 1000 for number in seen)
    assert (from_shards[False], from_shards[True]) == expected


def test_a_remote_is_fetched_as_it_is_needed(tmp_path):
    numbered_mds(tmp_path / "remote" / "train", 50, compression="zstd", hashes=["xxh64"])
    settings = {"remote": str(tmp_path / "remote"), "split": "train", "validate_hash": "xxh64"}
    spec = loader(tmp_path / "local", **settings)
    assert len(list(tmp_path.glob("local/train/*.mds"))) == 1
    assert numbers(rows(spec)) == numbers(rows(loader(**settings))) == list(range(50))
    with raises("remote-unused"):
        loader(tmp_path / "local", remote=str(tmp_path / "other"), split="train")
    with raises("shard-unreadable", naming="index.json"):
        loader(tmp_path / "new", remote=str(tmp_path / "other"), download_retry=1)


def test_a_bad_download_is_not_trusted_the_second_time(tmp_path):
    shard = numbered_mds(tmp_path / "remote", 4, hashes=["xxh64"]) / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    for _ in range(2):
        with raises("shard-unreadable", naming="Checksum"):
            loader(tmp_path / "local", remote=str(tmp_path / "remote"), validate_hash="xxh64")


def test_cache_limit(tmp_path):
    settings = {"remote": str(numbered_mds(tmp_path / "remote", 400)), "shuffle": True, "shuffle_block_size": 20}
    spec, seen = loader(tmp_path / "local", cache_limit="6kb", **settings), []
    for batch in spec.dataloader:
        seen += numbers(batch["input_ids"].tolist())
        with shards._DOWNLOADING:  # Between two of the prefetching thread's downloads.
            assert sum(file.stat().st_size for file in tmp_path.glob("local/*.mds")) <= 6000
    assert sorted(seen) == sorted(numbers(rows(spec))) == list(range(400))
    with raises("cache-limit"):
        loader(tmp_path / "local", cache_limit=1000, **settings)


def test_a_killed_job_does_not_block_the_next(tmp_path):
    remote = str(numbered_mds(tmp_path / "remote", 50))

    def killed_before_a_download_is_renamed():
        spec = loader(tmp_path / "local", remote=remote)
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        batches(spec)

    process = multiprocessing.get_context("fork").Process(target=killed_before_a_download_is_renamed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert numbers(rows(loader(tmp_path / "local", remote=remote))) == list(range(50))


def test_without_the_extra(tmp_path, monkeypatch):
    numbered_mds(tmp_path, 4)
    monkeypatch.setitem(sys.modules, "streaming.base.world", None)
    with raises("extra-missing", naming="--extras streaming"):
        loader(tmp_path)
