"""The ranks as a grid of replicas × shards, and averaging gradients over it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

# Composer's names. It reads them to save a sharded checkpoint from one replica only.
REPLICAS, SHARDS = "data_parallel_replicate", "data_parallel_shard"


def build_mesh(device_type: str, replicas: int, shards: int) -> DeviceMesh:
    """Neighbouring ranks share a replica, so that gathers stay within a node."""
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=(SHARDS,))
    return init_device_mesh(device_type, (replicas, shards), mesh_dim_names=(REPLICAS, SHARDS))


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
