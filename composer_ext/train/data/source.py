"""What text and MDS shards have in common."""

from typing import Protocol

import numpy as np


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

    def __getitem__(self, index: int) -> np.ndarray:
        """One sample's ids, at most max_seq_len of them."""
        ...
