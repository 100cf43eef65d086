"""The ranks as a grid of replicas × shards, and averaging gradients over it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from composer_ext.compat.process_groups import job_timeout

# Composer's names. It reads them to save a sharded checkpoint from one replica only.
REPLICAS, SHARDS = "data_parallel_replicate", "data_parallel_shard"


def build_mesh(device_type: str, replicas: int, shards: int) -> DeviceMesh:
    """Neighbouring ranks share a replica, so that gathers stay within a node."""
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=(SHARDS,))
    grid = torch.arange(replicas * shards, device="cpu").view(replicas, shards)
    groups = [own_group(grid.T, device_type), own_group(grid, device_type)]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=(REPLICAS, SHARDS))


def own_group(grid: torch.Tensor, device_type: str) -> dist.ProcessGroup:
    """Every rank calls this, and gets a new group of the ranks in its row, with the job's `dist_timeout`."""
    return dist.new_subgroups_by_enumeration(grid.tolist(), job_timeout(device_type))[0]


def gloo_average(mesh: DeviceMesh) -> Callable[[torch.Tensor], None]:
    """What turns the result of FSDP's reduce-scatter over the shards into the mean over all ranks, on gloo.

    On torch 2.7, gloo's reduce-scatter returns the sum when asked for the mean, and its all-reduce refuses the mean.
    """
    shards = mesh.get_group(SHARDS)
    excess = torch.empty(1)
    dist.reduce_scatter_tensor(excess, torch.ones(shards.size()), dist.ReduceOp.AVG, shards)
    replicas = mesh.get_group(REPLICAS) if mesh.ndim == 2 else None
    divisor = excess.item() * (replicas.size() if replicas else 1)

    def average(gradients: torch.Tensor) -> None:
        if replicas:
            dist.all_reduce(gradients, group=replicas)
        gradients.div_(divisor)

    return average
