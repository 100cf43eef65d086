"""Shard a model in place."""

from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from composer_ext.compat.fsdp_gradients import reduce_scatter_by_sum
from composer_ext.parallel.mesh import SHARDS, gloo_average

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def shard(
    root: nn.Module,
    units: Mapping[str, nn.Module],
    mesh: DeviceMesh,
    *,
    keep_gathered: Collection[str] = (),
    dtypes: tuple[str, str] = ("fp32", "fp32"),
) -> None:
    """Make each of `units` an FSDP unit, and `root` the unit of the rest. Parameters are replaced; names are not.

    `dtypes` are those that weights are gathered in and gradients are reduced in.
    """
    # Inputs are left as they are. FSDP would not cast them again when a checkpoint recomputes a unit inside it.
    policy = MixedPrecisionPolicy(_DTYPES[dtypes[0]], _DTYPES[dtypes[1]], cast_forward_inputs=False)
    average = gloo_average(mesh) if dist.get_backend() == "gloo" else None
    inner_first = sorted(units, key=lambda name: -name.count("."))
    # The root's backward follows its forward at once, so freeing its weights between them would gain nothing.
    for module, reshard in [*((units[name], name not in keep_gathered) for name in inner_first), (root, False)]:
        unit = fully_shard(
            module, mesh=mesh[SHARDS] if average else mesh, reshard_after_forward=reshard, mp_policy=policy
        )
        if mesh[SHARDS].size() == 1:
            reduce_scatter_by_sum(unit)
        if average:
            unit.set_all_reduce_hook(average)
