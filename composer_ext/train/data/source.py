"""What text, MDS shards and fine-tuning examples have in common: they give samples."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

_SHARD_SAMPLES = 256


class Sample(NamedTuple):
    """A row of a batch. Each array has max_seq_len entries."""

    ids: np.ndarray
    length: int
    """How many of the ids are real. Padding comes after them, where causal attention never looks."""
    loss_mask: np.ndarray
    """True for each token that the model learns to predict."""
    document_starts: np.ndarray | None
    """True for each token that begins a new document. None where documents are not kept apart."""
    positions_restart: bool = False
    """Whether each document counts its positions from 0, as it would alone."""


@dataclass(frozen=True)
class SampleFormat:
    """How plain tokens become a sample: all of them are learnt, and one id may separate documents."""

    length: int
    eos_token_id: int | None
    bos_token_id: int | None

    def sample(self, tokens: np.ndarray) -> Sample:
        count = min(len(tokens), self.length)
        ids = padded(tokens[:count], self.length)
        real = np.arange(self.length) < count
        starts = None
        if self.eos_token_id is not None:
            starts = np.concatenate([[False], ((ids == self.eos_token_id) & real)[:-1]])
        elif self.bos_token_id is not None:
            starts = (ids == self.bos_token_id) & real
        return Sample(ids, count, real, starts)


class Source(Protocol):
    name: str
    """For messages."""
    identity: str
    """Changes when the samples do, and not when their files move."""
    shard_sizes: np.ndarray
    """Samples in each run of them that is stored together."""
    origins: dict[str, tuple[float, float]]
    """The files that the samples come from, each with the part used, from 0 to 1."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


def padded(values: np.ndarray, length: int) -> np.ndarray:
    result = np.zeros(length, values.dtype)
    result[: len(values)] = values
    return result


def even_shards(samples: int) -> np.ndarray:
    """`shard_sizes` for samples that are all in one file."""
    return np.diff([*range(0, samples, _SHARD_SAMPLES), samples])
