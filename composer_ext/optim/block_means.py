"""The mean squared gradient of every block, for many parameters at once, whole or sharded.

Each rank sums the squares along the rows that it holds, which is all that a block of one row needs. Larger blocks are
pooled from their rows. Those that lie on several ranks come first in the pool, and one reduction completes them all.
The arithmetic is done on local tensors: on torch 2.7, a partial DTensor divided by one number reuses it for the next.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from composer_ext.core.dtensors import local
from composer_ext.errors import ComposerExtError
from composer_ext.optim.blocks import Blocks


class RowShards(NamedTuple):
    """The ranks that a parameter is divided among."""

    mesh: DeviceMesh
    mesh_dim: int


def sharding_of(parameter: Tensor) -> RowShards | None:
    if not isinstance(parameter, DTensor):
        return None
    divided = [dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    if not divided:
        return None
    if len(divided) > 1 or type(parameter.placements[divided[0]]) is not Shard:
        raise ComposerExtError(
            f"AdamMini can't update a parameter placed as {parameter.placements}.",
            "It follows sharding along one dimension of the mesh, as FSDP2 and its hybrid form do.",
            "Turn tensor parallelism off, or use AdamW.",
            id="adam-mini-placement",
        )
    return RowShards(parameter.device_mesh, divided[0])


def moment_dtype(parameter: Tensor) -> torch.dtype:
    """Squares vanish in fp16, and their running mean stalls in bf16."""
    return torch.promote_types(parameter.dtype, torch.float32)


def zero_second_moment(parameter: Tensor, blocks: Blocks) -> Tensor:
    """Sharded with the parameter's rows, and replicated where ranks divide each row."""
    held = local(parameter)
    zeros = torch.zeros(blocks.moment_shape(held.shape), dtype=moment_dtype(parameter), device=held.device)
    if not isinstance(parameter, DTensor):
        return zeros
    placements = [
        Replicate() if blocks.runs and not any(map(placement.is_shard, blocks.row_dims)) else placement
        for placement in parameter.placements
    ]
    whole = torch.empty(blocks.moment_shape(parameter.shape), device="meta")
    moment = DTensor.from_local(zeros, parameter.device_mesh, placements, shape=whole.shape, stride=whole.stride())
    return moment.to(held.device)  # from_local moves it to the mesh's device, where offloaded shards are not.


class BlockMeans:
    """For parameters that share a device and a sharding. It keeps indices, and none of the parameters' tensors."""

    def __init__(self, parameters: Sequence[Tensor], blocks: Sequence[Blocks]) -> None:
        self._sharding, self._device = sharding_of(parameters[0]), local(parameters[0]).device
        self._shapes = [cut.moment_shape(local(p).shape) for p, cut in zip(parameters, blocks, strict=True)]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._summed_dims = [
            [dim for dim in range(p.ndim) if cut.runs and dim not in cut.row_dims]
            for p, cut in zip(parameters, blocks, strict=True)
        ]
        row_lengths = [
            math.prod(p.shape[dim] for dim in dims) for p, dims in zip(parameters, self._summed_dims, strict=True)
        ]
        self._row_lengths = torch.tensor(np.repeat(row_lengths, self._sizes), dtype=torch.float32, device=self._device)

        shared: list[tuple[np.ndarray, int]] = []
        own: list[tuple[np.ndarray, int]] = []
        start = 0
        for parameter, cut, size in zip(parameters, blocks, self._sizes, strict=True):
            for rows, total, straddles in _pooled_blocks(parameter, cut) if cut.runs else ():
                (shared if straddles else own).append((start + rows, total))
            start += size
        pool = shared + own
        self.shared_blocks = len(shared)
        lengths = np.array([len(rows) for rows, _ in pool], dtype=np.int64)
        self._rows = self._indices(np.concatenate([lengths[:0], *(rows for rows, _ in pool)]))
        self._lengths = self._indices(lengths)
        self._block_of_row = self._indices(np.repeat(np.arange(len(pool)), lengths))
        self._totals = self._indices([total for _, total in pool])

    def __call__(self, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """For each local gradient, its rows' block means, in the shape of its second moment."""
        parts = zip(gradients, self._summed_dims, self._sizes, strict=True)
        squares = torch.cat([self._row_norms(*part) for part in parts]).square_()
        if len(self._lengths):
            # Unlike index_add, this adds in a fixed order on a GPU, so that replicas stay identical.
            sums = torch.segment_reduce(squares[self._rows], "sum", lengths=self._lengths, unsafe=True, initial=0)
            if self._sharding and self.shared_blocks:
                sums[: self.shared_blocks] = _summed_over_ranks(sums[: self.shared_blocks], self._sharding)
            squares[self._rows] = sums.div_(self._totals)[self._block_of_row]
        means = zip(squares.div_(self._row_lengths).split(self._sizes), self._shapes, strict=True)
        return [part.view(shape) for part, shape in means]

    def _row_norms(self, gradient: Tensor | None, dims: list[int], size: int) -> Tensor:
        if gradient is None:
            return torch.zeros(size, dtype=torch.float32, device=self._device)
        dtype = moment_dtype(gradient)
        return (torch.linalg.vector_norm(gradient, dim=dims, dtype=dtype) if dims else gradient.to(dtype)).flatten()

    def _indices(self, values: np.ndarray | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


def _pooled_blocks(parameter: Tensor, blocks: Blocks) -> list[tuple[np.ndarray, int, bool]]:
    """For each block that is more than one local row: its local rows, its count of rows, and if it spans ranks.

    Every rank lists the same blocks that span ranks in the same order, also those of which it holds nothing.
    """
    sharding = sharding_of(parameter)
    placement = cast(DTensor, parameter).placements[sharding.mesh_dim] if sharding else None
    if blocks.stacked and (placement is None or any(map(placement.is_shard, blocks.row_dims))):
        return []
    labels = blocks.labels()
    totals = np.bincount(labels)
    straddles, held = np.zeros(len(totals), dtype=bool), labels
    if sharding and placement:
        mesh, mesh_dim = sharding
        if placement.is_shard(blocks.axis):
            # Shards are cut as torch.chunk cuts, so the last ones may be short or empty.
            rank_of_row = np.arange(len(labels)) // math.ceil(len(labels) / mesh.size(mesh_dim))
            first_rows = np.unique(labels, return_index=True)[1]
            straddles[labels[rank_of_row != rank_of_row[first_rows][labels]]] = True
            held = labels[rank_of_row == mesh.get_local_rank(mesh_dim)]
        else:
            straddles[:] = mesh.size(mesh_dim) > 1
    order, counts = np.argsort(held, kind="stable"), np.bincount(held, minlength=len(totals))
    ends = counts.cumsum()
    return [
        (order[ends[block] - counts[block] : ends[block]], int(totals[block]), bool(straddles[block]))
        for block in np.flatnonzero(straddles | (counts > 1))
    ]


def _summed_over_ranks(values: Tensor, sharding: RowShards) -> Tensor:
    placements = [Partial() if dim == sharding.mesh_dim else Replicate() for dim in range(sharding.mesh.ndim)]
    return DTensor.from_local(values, sharding.mesh, placements).full_tensor()
