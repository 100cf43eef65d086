"""The dataset and sampler that torch's DataLoader runs, and what a checkpoint keeps of them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.data import DatasetConfig
from composer_ext.train.data.cache import digest
from composer_ext.train.data.order import Order
from composer_ext.train.data.source import Source

STATE_VERSION = 1
IGNORED_LABEL = -100
Batch = dict[str, Any]


class TokenDataset(Dataset):
    def __init__(
        self, sources: Sequence[Source], order: Order, config: DatasetConfig, max_seq_len: int, vocab_size: int
    ) -> None:
        self.sources, self.order, self.max_seq_len = sources, order, max_seq_len
        self._config, self._vocab_size = config, vocab_size
        self._starts = [0, *accumulate(map(len, sources))]
        settings = [order.counts, order.same_choice, order.shuffle and (order.seed, order.block)]
        self.identity = digest([[source.identity for source in sources], settings])
        self.resume_at = 0

    def __len__(self) -> int:
        return len(self.order)

    def __getitems__(self, samples: list[int]) -> Batch | ComposerExtError:
        """A whole batch. A worker would turn our error into a traceback, so it travels in the batch's place."""
        try:
            return self._batch([self.row(sample) for sample in samples])
        except ComposerExtError as error:
            return error

    def row(self, sample: int) -> np.ndarray:
        index = bisect_right(self._starts, sample) - 1
        ids = self.sources[index][sample - self._starts[index]]
        for extreme in (ids.min(initial=0), ids.max(initial=0)):
            require_in_vocabulary(int(extreme), self._vocab_size, self.sources[index].name)
        return ids

    def _batch(self, rows: list[np.ndarray]) -> Batch:
        # Padding is on the right, where causal attention never looks, so no attention mask is needed.
        labels = np.full((len(rows), self.max_seq_len), IGNORED_LABEL, np.int64)
        for index, row in enumerate(rows):
            labels[index, : len(row)] = row
        batch: Batch = {"input_ids": torch.from_numpy(labels.clip(min=0)), "labels": torch.from_numpy(labels)}
        if self._config.eos_token_id is not None:
            ends = labels == self._config.eos_token_id
            batch["sequence_id"] = torch.from_numpy(ends.cumsum(axis=1) - ends)
        elif self._config.bos_token_id is not None:
            batch["sequence_id"] = torch.from_numpy((labels == self._config.bos_token_id).cumsum(axis=1))
        if any(len(row) < self.max_seq_len for row in rows):
            batch["lengths"] = [len(row) for row in rows]
        return batch

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """Composer passes the samples that all ranks have done in this epoch."""
        return {"version": STATE_VERSION, "sample_in_epoch": num_samples, "identity": self.identity}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        state = state or {}
        if state.get("version", 0) > STATE_VERSION:
            raise ComposerExtError(
                "The checkpoint is from a newer composer-ext.",
                f"Its data position has format {state['version']}, and this version reads up to {STATE_VERSION}.",
                "Upgrade composer-ext.",
                id="newer-format",
            )
        self.resume_at = int(state.get("sample_in_epoch", 0))
        if state.get("identity") != self.identity:
            warn(
                "The checkpoint was trained on other data, or with another tokenizer, max_seq_len, shuffle or loader. "
                f"Training goes on from sample {self.resume_at:,} of the new order, so some may repeat or be missed.",
                id="data-changed",
            )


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
        return islice(chain(samples, repeat(0)), self.rank, share * world_size, world_size)


def raise_if_failed(batch: Batch | ComposerExtError) -> Batch:
    if isinstance(batch, ComposerExtError):
        raise batch
    return batch


def count_tokens(batch: Batch) -> dict[str, int]:
    """From shapes and Python numbers: a microbatch is on the device by now, and reading it would synchronise."""
    rows, width = batch["input_ids"].shape
    lengths = [min(length, width) for length in batch["lengths"]] if "lengths" in batch else [width] * rows
    return {"total": sum(lengths), "loss_generating": sum(max(length - 1, 0) for length in lengths)}


def require_in_vocabulary(token_id: int, vocab_size: int, name: str) -> None:
    if not 0 <= token_id < vocab_size:
        raise ComposerExtError(
            f"The token id {token_id} in {name} is beyond the model's vocabulary.",
            f"The model has ids 0 to {vocab_size - 1}, so it was made for another tokenizer.",
            "Raise model.vocab_size, or use data and a tokenizer that go with the model. "
            "For MDS tokens stored as plain bytes, check the dataset's token_encoding_type.",
            id="token-beyond-vocabulary",
        )
