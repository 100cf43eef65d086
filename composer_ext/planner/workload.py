"""What is to be planned: a model with its optimizers, one microbatch, and the machines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from composer_ext.core.options import Options
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.planner.hardware import Hardware
from composer_ext.train.config.run import RunConfig

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class FSDPSetup:
    copies: int
    shards: int
    reshards: bool
    gather_dtype: torch.dtype
    reduce_dtype: torch.dtype
    holds_gradients: bool
    """Whether gradients stay whole until the last microbatch."""
    adjustable: bool = True
    """Whether the planner may choose units and resharding."""
    fsdp2: bool = True

    @classmethod
    def of(
        cls, settings: FSDPSettings, world_size: int, ranks_per_node: int, precision: str | None, microbatches: int
    ) -> "FSDPSetup":
        copies, shards = settings.degrees(world_size, ranks_per_node)
        gather, reduce = settings.dtypes(precision, microbatches) if precision else ("fp32", "fp32")
        holds = microbatches > 1 and not settings.reduce_every_microbatch
        return cls(copies, shards, settings.reshards, _DTYPES[gather], _DTYPES[reduce], holds, adjustable=shards > 1)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    """A ComposerModel that fp8_ckpt has not touched. It may be on the meta device, and only copies of it are run."""
    optimizers: Sequence[Optimizer]
    batch: Any
    """One microbatch, of which only shapes and dtypes matter."""
    microbatches: int
    hardware: Hardware
    world_size: int = 1
    sharding: FSDPSetup | None = None
    """None on one device and under DDP."""
    autocast: bool = False
    """Whether matmuls run in 16 bits."""

    @property
    def shards(self) -> int:
        return self.sharding.shards if self.sharding else 1


def workload_for(
    config: RunConfig,
    options: Options,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    hardware: Hardware,
    world_size: int,
    ranks_per_node: int,
    microbatch_size: int | None = None,
) -> Workload:
    """The job that `composer-ext train` makes of a YAML."""
    size = microbatch_size or config.microbatch_size(world_size)
    microbatches = -(-config.device_batch_size(world_size) // size)
    precision = running_precision(config.precision, options, hardware)
    sharding = None
    if config.fsdp_config and config.fsdp_config.applies(world_size):
        sharding = FSDPSetup.of(config.fsdp_config, world_size, ranks_per_node, precision, microbatches)
    dataset = config.train_loader.dataset
    documents = dataset.eos_token_id is not None or dataset.bos_token_id is not None
    keys = ["input_ids", "labels", *(["sequence_id"] if documents else [])]
    batch = {key: torch.empty(size, config.max_seq_len, dtype=torch.long, device="meta") for key in keys}
    return Workload(
        model, optimizers, batch, microbatches, hardware, world_size, sharding, precision not in (None, "fp32")
    )


def ranks_in_a_collective(config: RunConfig | None, world_size: int, ranks_per_node: int) -> int:
    shards = config.fsdp_config.degrees(world_size, ranks_per_node)[1] if config and config.fsdp_config else 1
    return shards if shards > 1 else world_size


def running_precision(precision: str, options: Options, hardware: Hardware) -> str | None:
    """Composer's name for it, or None on a CPU, where FSDP's mixed precision does not apply either."""
    if not hardware.cuda:
        return None
    return "amp_bf16" if options.fp8.backend != "none" or precision == "amp_fp8" else precision
