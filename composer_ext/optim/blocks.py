"""How one parameter is cut into the blocks that each share a second moment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """Consecutive rows, in blocks of `size`. All of a parameter's runs with no size form one block together."""

    rows: int
    size: int | None


@dataclass(frozen=True)
class Blocks:
    role: str
    runs: tuple[Run, ...] = ()
    """With no runs it is plain Adam: every element is a block."""
    axis: int = 0
    """The dimension that counts rows, which are output features: 1 where a layer stores its weight transposed."""
    decays: bool = True
    stacked: bool = False
    """The first dimension counts experts, and every row of every expert is a block."""
    was_unplaced: bool = False
    """The first release kept a second moment for each of its elements."""

    @property
    def row_dims(self) -> tuple[int, ...]:
        return (0, self.axis) if self.stacked else (self.axis,)

    def moment_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A second moment for every row, repeated within a block, so that it is sharded just as the rows are."""
        return tuple(size if dim in self.row_dims or not self.runs else 1 for dim, size in enumerate(shape))

    def labels(self) -> np.ndarray:
        """The number of each row's block, counting from 0."""
        firsts, start, joint = [], 0, None
        for rows, size in self.runs:
            if size is None:
                joint = start if joint is None else joint
                firsts.append(np.full(rows, joint))
            else:
                firsts.append(start + np.arange(rows) // size * size)
            start += rows
        return np.unique(np.concatenate(firsts), return_inverse=True)[1]

    def count(self, shape: Sequence[int]) -> int:
        return len(np.unique(self.labels())) if self.runs else math.prod(shape)
