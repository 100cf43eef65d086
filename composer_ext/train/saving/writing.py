"""Composer's `save_checkpoint` in two halves: gathering the state, and writing it, which another thread may do."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from composer import State
from composer.utils import dist, reproducibility
from composer.utils.checkpoint import glob_filter
from torch.distributed import ProcessGroup

from composer_ext.compat.composer import weights_only_state, write_checkpoint_file
from composer_ext.compat.containers import tree_map
from composer_ext.train.signals import shielding_subprocesses

StateDict = dict[str, Any]


def gather_state(
    state: State, weights_only: bool, ignore_keys: list[str] | Callable[[StateDict], None] | None
) -> StateDict:
    """What this rank has of a checkpoint. Every rank calls this."""
    torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
    if weights_only:
        gathered: StateDict = {"state": weights_only_state(state)}
    else:
        gathered = {"state": state.state_dict(), "rng": reproducibility.get_rng_state()}
    if ignore_keys:
        (ignore_keys if callable(ignore_keys) else glob_filter(ignore_keys))(gathered)
        gathered.setdefault("state", {})
    if dist.get_global_rank() > 0:
        gathered.pop("rng", None)  # Rank 0 has every rank's.
    return gathered


class Snapshots:
    """Copies of the state in host memory, which training will not change. Each one overwrites the last."""

    def __init__(self) -> None:
        # Memory that is touched for the first time takes several times as long to fill.
        self._buffers: defaultdict[tuple[Any, ...], list[torch.Tensor]] = defaultdict(list)

    def take(self, gathered: StateDict, offloaded: bool) -> StateDict:
        """With `offloaded`, gathering has already copied the weights and the optimizer's moments from the GPU."""
        spare, self._buffers = self._buffers, defaultdict(list)
        by_id: dict[int, Any] = {}
        by_address: dict[tuple[Any, ...], torch.Tensor] = {}

        def keep(leaf: Any) -> None:
            # An optimizer counts its steps on the host, and there gathering copies nothing.
            if isinstance(leaf, torch.Tensor) and leaf.numel() > 1:
                by_id[id(leaf)] = leaf

        def to_host(leaf: Any) -> None:
            if not isinstance(leaf, torch.Tensor) or id(leaf) in by_id:
                return
            if type(leaf) is not torch.Tensor:  # Such as a CPU run's shards, which have no address of their own.
                by_id[id(leaf)] = leaf.detach().to("cpu", copy=True)
                return
            # Tied weights are two tensors on one piece of memory, which a file holds once.
            form = (leaf.dtype, leaf.shape, leaf.stride())
            if (address := (leaf.data_ptr(), form)) not in by_address:
                buffer = spare[form].pop() if spare[form] else torch.empty_like(leaf, device="cpu")
                by_address[address] = buffer.copy_(leaf.detach())
                self._buffers[form].append(buffer)
            by_id[id(leaf)] = by_address[address]

        if offloaded:
            tree_map(keep, [gathered["state"].get("model"), gathered["state"].get("optimizers")])
        tree_map(to_host, gathered)
        return copy.deepcopy(gathered, by_id)


def is_offloaded(state: State) -> bool:
    return state.fsdp_enabled and not any(parameter.is_cpu for parameter in state.model.parameters())


@dataclass(frozen=True)
class Writers:
    """The first `count` ranks, which hold one replica of the model between them. `group` is None for a full one."""

    count: int = 1
    group: ProcessGroup | None = None

    @classmethod
    def of(cls, state: State) -> "Writers":
        if not state.fsdp_sharded_state_dict_enabled:
            return cls()
        assert state.device_mesh is not None
        shards = state.device_mesh.get_group(state.device_mesh.ndim - 1)
        return cls(shards.size(), shards)

    def for_another_thread(self, timeout: float) -> "Writers":
        """Two threads can't share a group, and a second NCCL group can deadlock. Every rank calls this."""
        if self.group is None:
            return self
        ranks = list(range(self.count))
        return Writers(self.count, torch.distributed.new_group(ranks, timedelta(seconds=timeout), "gloo"))

    @property
    def include_this_rank(self) -> bool:
        return dist.get_global_rank() < self.count

    def write(self, gathered: StateDict, checkpoint: Path) -> list[Path]:
        """Every writer calls this, and gets the files that it wrote."""
        if self.group is None:
            checkpoint.parent.mkdir(parents=True, exist_ok=True)
            with shielding_subprocesses():
                write_checkpoint_file(gathered, str(checkpoint))
            return [checkpoint]
        # The tensors are on the host already, so the writer needs no CUDA stream to copy ahead on.
        writer = dcp.FileSystemWriter(checkpoint, per_thread_copy_ahead=0)
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(gathered, storage_writer=writer, planner=planner, process_group=self.group)
        rank = dist.get_global_rank()
        return [*checkpoint.glob(f"__{rank}_*.distcp"), *([checkpoint / ".metadata"] if rank == 0 else [])]
