"""The order of an epoch.

It is one sequence, a function of the seed and the epoch alone, and rank r takes every world-size-th sample from the
r-th on. So a global batch is the same at any world size, and a resume needs only the number of samples done.

A shuffle puts the shards in a random order and then delays each sample by a random distance, up to a block. Samples
mix widely, yet shards come into use one at a time, and only two blocks are ever in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_SHARDS, _DELAYS, _CHOICE = range(3)


@dataclass(frozen=True)
class Order:
    shard_sizes: Sequence[np.ndarray]
    """For each source. Samples are numbered through all the sources in turn."""
    counts: Sequence[int]
    """How many samples an epoch takes from each source: fewer or more than it has, or all."""
    seed: int
    shuffle: bool
    block: int
    same_choice: bool
    """Take the same part of a source in every epoch."""

    def __len__(self) -> int:
        return sum(self.counts)

    def samples(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """The epoch's sample numbers from position `start` on, about a block at a time."""
        first, size, shift, taken = self._runs(epoch).T
        ends = np.cumsum(taken)
        for positions in self._positions(epoch, start):
            run = np.searchsorted(ends, positions, side="right")
            yield first[run] + (shift[run] + positions - (ends[run] - taken[run])) % size[run]

    def _random(self, *key: int) -> np.random.RandomState:
        # Not the global generator, and not numpy's newer one, whose numbers may change between releases.
        return np.random.RandomState([self.seed % 2**32, *key])

    def _runs(self, epoch: int) -> np.ndarray:
        """A row for each use of a shard: its first sample, its size, where in it to begin, and how many to take."""
        random = self._random(_CHOICE, 0 if self.same_choice else epoch)
        runs, offset = [], 0
        for sizes, count in zip(self.shard_sizes, self.counts, strict=True):
            ends, total = np.cumsum(sizes), int(sizes.sum())
            first = offset + ends - sizes
            repeats, rest = divmod(count, total)
            runs.append(np.tile(np.stack([first, sizes, np.zeros_like(sizes), sizes], axis=1), (repeats, 1)))
            if rest:
                # Each shard gives its share, rounded so that the shares add up. Python's integers do not overflow.
                shares = np.diff((ends.astype(object) * rest + int(random.randint(total))) // total, prepend=0)
                runs.append(np.stack([first, sizes, random.randint(sizes), shares.astype(np.int64)], axis=1))
            offset += total
        rows = np.concatenate(runs)
        return rows[self._random(_SHARDS, epoch).permutation(len(rows))] if self.shuffle else rows

    def _positions(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        total, block = len(self), self.block
        if not self.shuffle:
            yield from (np.arange(at, min(at + block, total)) for at in range(start, total, block))
            return

        def delayed(index: int) -> tuple[np.ndarray, np.ndarray]:
            positions = np.arange(max(index, 0) * block, min((index + 1) * block, total))
            delays = self._random(_DELAYS, epoch, max(index, 0)).random_sample(len(positions))
            return positions, positions + block * delays

        index = start // block
        waiting, due = delayed(index - 1)
        waiting, due = waiting[due >= index * block], due[due >= index * block]
        done = min(index * block, total) - len(waiting)
        while done < total:
            waiting, due = map(np.concatenate, zip((waiting, due), delayed(index), strict=True))
            index += 1
            now = due < index * block
            ready = waiting[now][np.argsort(due[now], kind="stable")]
            yield ready[max(start - done, 0) :]
            waiting, due, done = waiting[~now], due[~now], done + len(ready)
