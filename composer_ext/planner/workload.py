"""What is to be planned: a model with its optimizers, one microbatch, and the machines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from composer_ext.core.options import Options
from composer_ext.core.precision import outer_precision
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.planner.hardware import Hardware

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
    def of(cls, settings: FSDPSettings, ranks: RankLayout, precision: str | None, microbatches: int) -> "FSDPSetup":
        copies, shards = ranks.replicas, ranks.shards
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
    context: RunContext, options: Options, model: nn.Module, optimizers: Sequence[Optimizer], hardware: Hardware
) -> Workload:
    """The job that `composer-ext train` makes of a YAML."""
    ranks, microbatches = context.ranks, context.microbatches
    precision = running_precision(context.precision, options, hardware)
    sharding = FSDPSetup.of(ranks.fsdp, ranks, precision, microbatches) if ranks.fsdp else None
    keys = ["input_ids", "labels", *(["sequence_id"] if context.marks_documents else [])]
    shape = context.microbatch_size, context.sequence_length
    batch = {key: torch.empty(shape, dtype=torch.long, device="meta") for key in keys}
    autocast = precision not in (None, "fp32")
    return Workload(model, optimizers, batch, microbatches, hardware, ranks.world_size, sharding, autocast)


def running_precision(precision: str, options: Options, hardware: Hardware) -> str | None:
    """Composer's name for it, or None on a CPU, where FSDP's mixed precision does not apply either."""
    return outer_precision(precision, fp8=options.fp8.abilities.is_fp8) if hardware.cuda else None
