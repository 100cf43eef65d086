import os
from collections import Counter

import numpy as np
import pytest
import torch
from composer import Callback, Trainer
from composer.models import ComposerModel
from hypothesis import given
from hypothesis import strategies as st

from composer_ext.train.data.batches import RankSampler
from composer_ext.train.data.order import Order
from tests.expect import raises, warns
from tests.ranks import run_ranks
from tests.train.data.loaders import loader, numbered_mds, numbered_text, numbers, rows

SHARDS = st.lists(st.integers(1, 30), min_size=1, max_size=6).map(np.array)


def epoch_of(order, epoch=0, start=0):
    return [sample for block in order.samples(epoch, start) for sample in block.tolist()]


@given(st.lists(st.tuples(SHARDS, st.integers(0, 200)), min_size=1, max_size=3), st.booleans(), st.integers(1, 99))
def test_an_epoch_uses_samples_evenly_and_can_start_anywhere(sources, shuffle, block):
    order = Order(*zip(*sources, strict=True), seed=3, shuffle=shuffle, block=block, same_choice=False)
    samples = epoch_of(order, 2)
    uses, first = Counter(samples), 0
    for sizes, count in sources:
        own = [uses[sample] for sample in range(first, first + sizes.sum())]
        assert sum(own) == count
        assert max(own) - min(own) <= 1
        first += sizes.sum()
    for start in {0, 1, block - 1, block, len(samples) // 2, len(samples), len(samples) + 200}:
        assert epoch_of(order, 2, start) == samples[start:]


def test_the_order_is_the_one_that_stored_checkpoints_count_in():
    order = Order([np.array([4, 4, 2]), np.array([3])], [7, 5], seed=17, shuffle=True, block=4, same_choice=False)
    assert epoch_of(order, 1) == [1, 2, 0, 8, 4, 11, 12, 5, 12, 10, 6, 11]


def test_a_shuffle_mixes_shards_but_needs_few_at_a_time():
    order = Order([np.full(200, 100)], [20_000], seed=0, shuffle=True, block=1000, same_choice=False)
    shards = np.array(epoch_of(order)) // 100
    assert len(set(shards[5000:5064])) >= 8
    assert max(np.ptp(np.flatnonzero(shards == shard)) for shard in range(200)) < 1200
    assert epoch_of(order, 1)[:50] != epoch_of(order, 0)[:50]


def test_seeds_and_sampling_methods(tmp_path):
    path = numbered_text(tmp_path / "a.txt", 100)

    def seen(epoch=0, train=True, **settings):
        spec = loader(path, shuffle=True, train=train, **settings)
        spec.dataloader.sampler.set_epoch(epoch)
        return numbers(rows(spec))

    assert seen() == seen(shuffle_seed=1) != seen(shuffle_seed=2)
    assert seen(0, train=False) == seen(5, train=False)
    assert set(seen(0, epoch_size=10)) != set(seen(1, epoch_size=10))
    assert set(seen(0, epoch_size=10, sampling_method="fixed")) == set(seen(1, epoch_size=10, sampling_method="fixed"))
    assert [len(seen(batch=8, outer={"drop_last": drop})) for drop in (True, False, None)] == [96, 100, 96]


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_get_equal_shares(tmp_path, world_size):
    dataset = loader(numbered_text(tmp_path / "a.txt", 50), shuffle=True).dataloader.dataset
    whole = epoch_of(dataset.order)
    for train in (True, False):
        samplers = [RankSampler(dataset, world_size, rank, train) for rank in range(world_size)]
        together = [sample for samples in zip(*samplers, strict=True) for sample in samples]
        assert len(together) == len(samplers[0]) * world_size
        assert together[:50] == (whole[: 50 - 50 % world_size] if train else whole)


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_leaves_the_global_generators_alone(tmp_path, workers):
    path = numbered_text(tmp_path / "a.txt", 40)
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    assert sorted(numbers(rows(loader(path, shuffle=True, outer={"num_workers": workers})))) == list(range(40))
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()[1:3]), (before[0].numpy(), before[1]))


def test_resuming_on_other_data_or_from_a_newer_version(tmp_path):
    path = numbered_text(tmp_path / "a.txt", 40)
    state = loader(path).dataloader.dataset.state_dict(6, True)
    with warns("data-changed"):
        loader(path, shuffle=True).dataloader.dataset.load_state_dict(state)
    with raises("newer-format"):
        loader(path).dataloader.dataset.load_state_dict(state | {"version": 2})


class Scale(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return self.weight.sum()

    def loss(self, outputs, batch):
        return outputs


class Recorder(Callback):
    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        self.seen.append(numbers(state.batch["input_ids"].tolist()))


def train(local, batch, duration, workers=0, subset=-1, dataset=None, **keywords):
    """The numbers of the samples in each step."""
    model, recorder = Scale(), Recorder()
    dataset = dataset or {"shuffle_block_size": 8}
    data = loader(local, batch=batch, shuffle=True, outer={"num_workers": workers}, subset=subset, **dataset)
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0),
        train_dataloader=data,
        train_subset_num_batches=subset,
        max_duration=duration,
        callbacks=[recorder],
        progress_bar=False,
        device="cpu",
        save_interval="1ba",
        save_filename="{batch}.pt",
        **keywords,
    )
    trainer.fit()
    trainer.close()
    return recorder.seen


@pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")
@pytest.mark.parametrize(("write", "workers"), [(numbered_text, 0), (numbered_mds, 2)])
def test_a_resume_neither_repeats_nor_skips(tmp_path, write, workers):
    local = write(tmp_path / "a.txt", 26)
    whole = train(local, 6, "11ba", workers, save_folder=str(tmp_path))
    assert len({sample for step in whole[:4] for sample in step}) == 24
    assert whole[:4] != whole[4:8]
    for step in (2, 4, 5):  # Within the first epoch, at its end, and within the second.
        assert train(local, 6, "11ba", workers, load_path=str(tmp_path / f"{step}.pt")) == whole[step:]
    halves = train(local, 3, "6ba", load_path=str(tmp_path / "2.pt"))
    assert [halves[0] + halves[1], halves[2] + halves[3]] == whole[2:4]


def test_a_resume_in_a_shortened_epoch(tmp_path):
    local = numbered_text(tmp_path / "a.txt", 26)
    whole = train(local, 2, "6ba", subset=3, save_folder=str(tmp_path))
    assert train(local, 2, "6ba", subset=3, load_path=str(tmp_path / "2.pt")) == whole[2:]


def on_two_ranks(folder, cache):
    os.environ["COMPOSER_EXT_CACHE"] = str(cache)
    rank = torch.distributed.get_rank()
    resumed = train(folder / "a.txt", 3, "7ba", load_path=str(folder / "2.pt"))
    remote = loader(folder / "copy", remote=str(folder / "mds"), shuffle=True, batch=1)
    with raises("ranks-data-differ", naming="Rank 1"):
        loader(folder / "a.txt", shuffle=True, shuffle_seed=rank)
    return resumed, numbers(rows(remote))


def test_two_ranks_share_the_cache_and_go_on_from_one_ranks_checkpoint(tmp_path):
    whole = train(numbered_text(tmp_path / "a.txt", 26), 6, "7ba", save_folder=str(tmp_path))
    numbered_mds(tmp_path / "mds", 60, compression="zstd")
    (first, first_mds), (second, second_mds) = run_ranks(2, on_two_ranks, tmp_path, tmp_path / "cache")
    assert (first, second) == ([step[0::2] for step in whole[2:]], [step[1::2] for step in whole[2:]])
    assert len(list((tmp_path / "cache").rglob("*.tokens"))) == 1
    assert sorted(first_mds + second_mds) == list(range(60))
