"""The dataset and sampler that torch's DataLoader runs, and what a checkpoint keeps of them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice, repeat
from math import ceil
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.data.collate import Batch, collate
from composer_ext.train.data.corpus import digest
from composer_ext.train.data.mds import MDSSource
from composer_ext.train.data.order import Order
from composer_ext.train.data.prefetch import prefetching
from composer_ext.train.data.shards import Shards
from composer_ext.train.data.source import Sample, Source

STATE_VERSION = 1
_SHARDS_AHEAD = 2


class TokenDataset(Dataset):
    def __init__(self, sources: Sequence[Source], order: Order, vocab_size: int) -> None:
        self.sources, self.order, self._vocab_size = sources, order, vocab_size
        self._starts = [0, *accumulate(map(len, sources))]
        settings = [order.counts, order.same_choice, order.shuffle and (order.seed, order.block)]
        self.identity = digest([[source.identity for source in sources], settings])
        self.resume_at = 0

    def __len__(self) -> int:
        return len(self.order)

    def __getitems__(self, numbers: list[int]) -> Batch | ComposerExtError:
        """A whole batch. A worker would turn our error into a traceback, so it travels in the batch's place."""
        try:
            return collate([self.sample(number) for number in numbers])
        except ComposerExtError as error:
            return error

    def sample(self, number: int) -> Sample:
        source, index = self._locate(number)
        sample = source[index]
        require_ids_in_vocabulary(sample, self._vocab_size, source.name)
        return sample

    def with_prefetch(self, numbers: Iterator[int], world_size: int) -> Iterator[int]:
        """A rank's sample numbers, with the shards that it needs next on their way."""
        sharded = [it.shards for it in self.sources if isinstance(it, MDSSource) and it.shards.need_fetching]
        if not sharded:
            return numbers

        def locate(number: int) -> tuple[Shards | None, int]:
            source, index = self._locate(number)
            return source.shards if isinstance(source, MDSSource) else None, index

        largest = max(int(shards.sizes.max()) for shards in sharded)
        return prefetching(numbers, locate, ceil(_SHARDS_AHEAD * largest / world_size))

    def _locate(self, number: int) -> tuple[Source, int]:
        index = bisect_right(self._starts, number) - 1
        return self.sources[index], number - self._starts[index]

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """Composer passes the samples that all ranks have done in this epoch."""
        return {"version": STATE_VERSION, "sample_in_epoch": num_samples, "identity": self.identity}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self.resume_at = samples_done(state, self.identity)


class RankSampler(DistributedSampler):
    """This rank's share of the order. Composer tells only a DistributedSampler which epoch it is."""

    def __init__(self, dataset: TokenDataset, world_size: int, rank: int, train: bool, stop: int | None = None) -> None:
        # Ranks need equal shares. Training drops the odd samples; evaluation pads, and Composer discounts the padding.
        super().__init__(dataset, world_size, rank, drop_last=train)
        self._tokens, self._train, self._start = dataset, train, 0
        self._stop = min(stop or len(dataset), len(dataset))

    def set_epoch(self, epoch: int) -> None:
        # Evaluation stays at epoch 0, so that its losses can be compared with one another.
        if self._train:
            self.epoch, self._start, self._tokens.resume_at = epoch, self._tokens.resume_at, 0

    def __iter__(self) -> Iterator[int]:
        order, world_size = self._tokens.order, self.num_replicas
        samples = chain.from_iterable(block.tolist() for block in order.samples(self.epoch, self._start))
        left = max(self._stop - self._start, 0)
        share = left // world_size if self._train else self.num_samples
        own = islice(chain(samples, repeat(0)), self.rank, share * world_size, world_size)
        return self._tokens.with_prefetch(own, world_size)


def samples_done(state: Mapping[str, Any] | None, identity: str) -> int:
    """Where in its epoch a checkpoint was saved."""
    state = state or {}
    if state.get("version", 0) > STATE_VERSION:
        raise ComposerExtError(
            "The checkpoint is from a newer composer-ext.",
            f"Its data position has format {state['version']}, and this version reads up to {STATE_VERSION}.",
            "Upgrade composer-ext.",
            id="newer-format",
        )
    done = int(state.get("sample_in_epoch", 0))
    if state.get("identity") != identity:
        warn(
            "The checkpoint was trained on other data, or with another tokenizer, max_seq_len, shuffle or loader. "
            f"Training goes on from sample {done:,} of the new order, so some may repeat or be missed.",
            id="data-changed",
        )
    return done


def raise_if_failed(batch: Batch | ComposerExtError) -> Batch:
    if isinstance(batch, ComposerExtError):
        raise batch
    return batch


def require_ids_in_vocabulary(sample: Sample, vocab_size: int, name: str) -> None:
    for extreme in (sample.ids.min(), sample.ids.max()):
        require_in_vocabulary(int(extreme), vocab_size, name)


def require_in_vocabulary(token_id: int, vocab_size: int, name: str) -> None:
    if not 0 <= token_id < vocab_size:
        raise ComposerExtError(
            f"The token id {token_id} in {name} is beyond the model's vocabulary.",
            f"The model has ids 0 to {vocab_size - 1}, so it was made for another tokenizer.",
            "Use data and a tokenizer that go with the model. For tokens that you added, raise an MPT's vocab_size, "
            "or set a Hugging Face model's allow_embedding_resizing. "
            "For MDS tokens stored as plain bytes, check the dataset's token_encoding_type.",
            id="token-beyond-vocabulary",
        )
