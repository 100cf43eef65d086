"""What is to be planned: a model with its optimizers, one microbatch, and the machines."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from composer_ext.compat.tracing import tree_flatten
from composer_ext.core.options import Options
from composer_ext.core.precision import outer_precision
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.cp_options import allowed_degrees
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.planner.hardware import Hardware

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class FSDPSetup:
    replicas: int
    shards: int
    reshards: bool
    gather_dtype: torch.dtype
    reduce_dtype: torch.dtype
    holds_gradients: bool
    """Whether gradients stay whole until the last microbatch."""
    adjustable: bool = True
    """Whether the planner may choose units and resharding."""
    fsdp2: bool = True
    may_reduce_early: bool = False
    """Whether the planner may reduce gradients after every microbatch, in place of holding them."""

    @classmethod
    def of(cls, settings: FSDPSettings, ranks: RankLayout, precision: str | None, microbatches: int) -> "FSDPSetup":
        replicas, shards = ranks.replicas, ranks.shards
        gather, reduce = settings.dtypes(precision, microbatches) if precision else ("fp32", "fp32")
        holds = microbatches > 1 and not settings.reduce_every_microbatch
        setup = cls(replicas, shards, settings.reshards, _DTYPES[gather], _DTYPES[reduce], holds, adjustable=shards > 1)
        left_open = "reduce_every_microbatch" not in settings.model_fields_set
        return replace(setup, may_reduce_early=holds and left_open and shards > 1)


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
    context_degree: int = 1
    """How many ranks split each sequence. The model has been told, and takes its part of `batch` by itself."""
    higher_degrees: Sequence[int] = ()
    """The others that this run allows, in rising order."""

    @property
    def must_hold_gradients(self) -> bool:
        return self.sharding is not None and self.sharding.holds_gradients and not self.sharding.may_reduce_early

    @property
    def samples(self) -> int:
        """In the microbatch."""
        return next((len(leaf) for leaf in tree_flatten(self.batch)[0] if getattr(leaf, "ndim", 0)), 1)

    @property
    def shards(self) -> int:
        return self.sharding.shards if self.sharding else 1


def workload_for(
    context: RunContext, options: Options, model: Any, optimizers: Sequence[Optimizer], hardware: Hardware
) -> Workload:
    """The job that `composer-ext train` makes of a YAML."""
    ranks, microbatches = context.ranks, context.microbatches
    precision = running_precision(context.precision, options, hardware)
    sharding = FSDPSetup.of(ranks.fsdp, ranks, precision, microbatches) if ranks.fsdp else None
    keys = ["input_ids", "labels", *(["sequence_id"] if context.marks_documents else [])]
    shape = context.microbatch_size, context.sequence_length
    batch = {key: torch.empty(shape, dtype=torch.long, device="meta") for key in keys}
    autocast = precision not in (None, "fp32")
    job = Workload(model, optimizers, batch, microbatches, hardware, ranks.world_size, sharding, autocast)
    degree, samples = ranks.context_parallel_size, context.device_batch_size * ranks.data_parallel_size
    higher = [d for d in context_degrees(model, context.sequence_length, ranks.world_size, samples) if d > degree]
    model.split_sequences(degree, context.sequence_length)
    return replace(job, context_degree=degree, higher_degrees=higher)


def context_degrees(model: Any, length: int, world_size: int, samples: int) -> list[int]:
    """The context-parallel degrees that suit the model and a batch of `samples`. This leaves the model split."""
    degrees = []
    for degree in allowed_degrees(model.attention_heads or 1, length, world_size):
        with suppress(ComposerExtError):
            model.split_sequences(degree, length)
            degrees.append(degree)
    return [degree for degree in degrees if samples % (world_size // degree) == 0]


def running_precision(precision: str, options: Options, hardware: Hardware) -> str | None:
    """Composer's name for it, or None on a CPU, where FSDP's mixed precision does not apply either."""
    return outer_precision(precision, fp8=options.fp8.abilities.is_fp8) if hardware.cuda else None
