"""Shards in an object store: fetched ahead by our reader, and divided among nodes by Streaming's."""

import atexit
import json
import os
import tempfile
import time
from collections import Counter

import pytest
import torch

from composer_ext.parallel.layout import RankLayout
from tests.expect import raises, warns
from tests.ranks import run_ranks
from tests.s3 import s3, s3_environment, s3_server  # noqa: F401
from tests.train.data.loaders import KEPT, batches, loader, numbered_mds, numbered_text, numbers, rows
from tests.train.data.test_order import train

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")
STREAMING = {"reader": "streaming"}


def test_our_reader_fetches_a_few_shards_ahead_and_each_once(tmp_path, s3):  # noqa: F811
    remote = s3.upload(numbered_mds(tmp_path / "mds", 80, compression="zstd"), "data")
    in_order = [f"data/{file.name}" for file in sorted((tmp_path / "mds").iterdir())]
    reading = iter(loader(tmp_path / "local", remote=remote).dataloader)
    first, deadline = next(reading), time.monotonic() + 60
    while not (tmp_path / "local" / "shard.00002.mds").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert s3.downloads() == in_order[:4] != in_order
    assert numbers(row for batch in (first, *reading) for row in batch["input_ids"].tolist()) == list(range(80))
    assert s3.downloads() == in_order


def test_the_order_is_streamings_own(tmp_path):
    from streaming import Stream, StreamingDataset

    folders = [str(numbered_mds(tmp_path / "a", 30)), str(numbered_mds(tmp_path / "b", 10, first=100))]
    keys = {"shuffle": True, "shuffle_seed": 5, "num_canonical_nodes": 2, "batching_method": "stratified"}
    streams = {name: {"local": name, "proportion": 1} for name in folders}
    spec = loader(streams=streams, batch=4, outer={"persistent_workers": True}, **STREAMING, **keys)
    theirs = StreamingDataset(streams=[Stream(local=name, proportion=1) for name in folders], batch_size=4, **keys)
    for _ in range(2):
        assert rows(spec) == [row["tokens"].tolist() for row in theirs]


def test_a_resume_neither_repeats_nor_skips(tmp_path):
    local, settings = numbered_mds(tmp_path / "mds", 26), {"workers": 2, "dataset": STREAMING}
    whole = train(local, 6, "11ba", save_folder=str(tmp_path), **settings)
    assert len({sample for step in whole[:4] for sample in step}) == 24
    assert whole[:4] != whole[4:8]
    for step in (4, 5):  # At the end of the first epoch, and within the second.
        assert train(local, 6, "11ba", load_path=str(tmp_path / f"{step}.pt"), **settings) == whole[step:]


def test_a_position_between_epochs_and_one_of_version_1(tmp_path):
    def fresh(state=None, subset=-1):
        spec = loader(tmp_path, shuffle=True, subset=subset, **STREAMING)
        if state:
            spec.dataloader.dataset.load_state_dict(state)
            assert spec.dataloader.dataset.state_dict(state["sample_in_epoch"], True) == state
        return spec

    numbered_mds(tmp_path, 12)
    unbroken = fresh()
    first, between, second = rows(unbroken), unbroken.dataloader.dataset.state_dict(0, True), rows(unbroken)
    assert rows(fresh(between)) == second != first
    kept = json.loads((KEPT / "version-1.streaming.json").read_text())
    assert rows(fresh(kept, subset=5)) == second[4:10]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_download_stops_the_run_and_does_not_end_the_epoch(tmp_path, workers):
    shard = numbered_mds(tmp_path / "remote", 50, hashes=["xxh64"]) / "shard.00002.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    settings = {"remote": str(shard.parent), "validate_hash": "xxh64", "outer": {"num_workers": workers}}
    with raises("shard-unreadable", naming="shard.00002.mds"):
        batches(loader(tmp_path / "local", **settings, **STREAMING))


def test_what_streamings_reader_is_not_used_for(tmp_path):
    with raises("streaming-setup", naming="a.txt"):
        loader(numbered_text(tmp_path / "a.txt", 4), **STREAMING)
    with warns("key-unused", naming="reader"):
        assert numbers(rows(loader(numbered_mds(tmp_path / "mds", 3), train=False, **STREAMING))) == [0, 1, 2]


def on_two_nodes(folder, remote, environment):
    rank = torch.distributed.get_rank()
    node = folder / f"node-{rank // 2}"
    os.environ.update(environment, LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank % 2), NODE_RANK=str(rank // 2))
    tempfile.tempdir = str(node)
    seen = []
    for degree in (1, 2):
        ranks = RankLayout(4, rank=rank, context_parallel_size=degree)
        spec = loader(
            node / str(degree), remote=f"{remote}/{degree}", shuffle=True, batch=degree, ranks=ranks, **STREAMING
        )
        seen.append([numbers(batch["input_ids"].tolist()) for batch in batches(spec)])
        torch.distributed.barrier()
    atexit._run_exitfuncs()  # They free Streaming's shared memory, and a rank's process ends without them.
    return seen


@pytest.mark.slow
def test_each_of_two_nodes_downloads_about_half_of_the_shards(tmp_path, s3, s3_server):  # noqa: F811
    shards = len(list(numbered_mds(tmp_path / "mds", 560).glob("*.mds")))
    for degree in (1, 2):
        s3.upload(tmp_path / "mds", str(degree))
    # Real nodes do not share /dev/shm. Streaming numbers its blocks there from the first that has no lock file.
    for node, first in enumerate((200, 300)):
        (tmp_path / f"node-{node}").mkdir()
        for number in range(first):
            (tmp_path / f"node-{node}" / f"{number:06}_barrier_filelock").touch()
    alone, split = zip(*run_ranks(4, on_two_nodes, tmp_path, s3.url, s3_environment(s3_server[0])), strict=True)

    def steps(ranks):
        return [sorted(sample for batch in step for sample in batch) for step in zip(*ranks, strict=True)]

    assert sorted(sample for step in steps(alone) for sample in step) == list(range(560))
    assert (split[0], split[2]) == (split[1], split[3]), "ranks that split a sequence read the same samples"
    assert steps(split[::2]) == steps(alone)
    on_disk = Counter(file.parent for file in tmp_path.glob("node-*/*/*.mds"))
    print(f"Of {shards} shards, the nodes have {list(on_disk.values())}")
    # Each node also reads the first shard, to check its rows, and one shard lies across the middle.
    assert len(on_disk) == 4
    assert max(on_disk.values()) <= shards // 2 + 2 < shards * 0.6
    assert sum(name.endswith(".mds") for name in s3.downloads()) == on_disk.total()
