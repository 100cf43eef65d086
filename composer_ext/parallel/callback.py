"""Sharding inside Composer's Trainer: once before it loads, then the gradient reduction of each step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from composer import Callback, Logger, State
from composer.distributed.fsdp2_utils import sync_optimizer_and_model_params
from composer.utils.parallelism import FSDP2Config
from torch.distributed.checkpoint import LoadPlanner
from torch.distributed.fsdp import FSDPModule

from composer_ext.compat.composer import device_type_of
from composer_ext.console import notice, table
from composer_ext.core.blocks import find_blocks
from composer_ext.core.materialize import materialize
from composer_ext.core.options import Options
from composer_ext.errors import warn
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from composer_ext.parallel.units import choose_units


class Planned(Protocol):
    @property
    def reduces_early(self) -> bool: ...


class Transforms(Protocol):
    """`FP8Checkpointing`, whose options are final only after its INIT."""

    options: Options

    @property
    def budget(self) -> Planned | None: ...


@dataclass
class _Sharded(FSDP2Config):
    """Tells Composer's saving, loading and clipping that the model is on FSDP2."""

    sharded_ckpt_prefix_dir: str = ""
    load_planner: LoadPlanner | None = None

    def __post_init__(self) -> None:
        """Composer's warns about its own FSDP2 path, which is not taken."""


class Sharding(Callback):
    """Needs a Trainer with an empty `ParallelismConfig()`, and a ComposerModel whose weights are all under `.model`.

    `initial_tensors` fills a model that is on the meta device. `microbatches` is the number in a whole batch.
    `load_planner` reads every sharded checkpoint.
    """

    def __init__(
        self,
        ranks: RankLayout,
        transforms: Transforms | None,
        initial_tensors: Iterable[tuple[str, torch.Tensor]] | None,
        microbatches: int,
        load_planner: LoadPlanner | None = None,
    ) -> None:
        assert ranks.fsdp is not None
        self._ranks, self._settings, self._transforms = ranks, ranks.fsdp, transforms
        self._initial_tensors, self._microbatches = initial_tensors, microbatches
        self._load_planner = load_planner
        self._units: list[FSDPModule] = []
        self._update_fp8_scales: Callable[[], None] | None = None
        self._samples_left = 0

    def before_load(self, state: State, logger: Logger) -> None:
        settings, model = self._settings, state.model
        options = self._transforms.options if self._transforms else None
        for message in settings.ignored():
            warn(message, id="key-unused")
        replicas, shards = self._ranks.replicas, self._ranks.shards
        blocks = find_blocks(model, options.blocks if options else None)
        units, keep_gathered = choose_units(model, blocks, options, settings)
        on_gpu = state.device.name == "gpu"
        device_type = device_type_of(state.device)
        dtypes = settings.dtypes(state.precision.value, self._microbatches) if on_gpu else ("fp32", "fp32")
        mesh = build_mesh(device_type, replicas, shards)

        with sync_optimizer_and_model_params(state.optimizers[0], model):
            if options and options.fp8.all_gather:
                from composer_ext.core.fp8.torchao import gather_in_fp8

                self._update_fp8_scales = gather_in_fp8(model, shards)
            shard(model.get_submodule("model"), units, mesh, keep_gathered=keep_gathered, dtypes=dtypes)
            if self._initial_tensors is not None:
                materialize(model, self._initial_tensors, device_type)
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        state.device_mesh = mesh
        state.fsdp_config = _Sharded(
            mesh,
            state_dict_type=settings.state_dict_type,
            sharded_ckpt_prefix_dir=settings.sharded_ckpt_prefix_dir,
            load_planner=self._load_planner,
        )
        self._report((replicas, shards), [*units], len(keep_gathered), dtypes, on_gpu)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._samples_left = _samples(state.batch)
        self._prepare_weights()

    def before_backward(self, state: State, logger: Logger) -> None:
        # No event says which microbatch is the last, and a short batch has fewer of them.
        self._samples_left -= _samples(state.batch)
        reduces = self._samples_left <= 0 or self._reduces_every_microbatch
        for unit in self._units:
            unit.set_requires_gradient_sync(reduces, recurse=False)

    def eval_start(self, state: State, logger: Logger) -> None:
        self._prepare_weights()

    def eval_end(self, state: State, logger: Logger) -> None:
        """With no backward to free them, the root's weights and those of units that don't reshard stay gathered."""
        for unit in self._units:
            unit.reshard()

    @property
    def _reduces_every_microbatch(self) -> bool:
        """As the YAML says, or else the memory plan, which a checkpoint's plan may replace."""
        budget = self._transforms.budget if self._transforms else None
        return self._settings.reduce_every_microbatch or (budget is not None and budget.reduces_early)

    def _prepare_weights(self) -> None:
        if self._update_fp8_scales:
            self._update_fp8_scales()

    def _report(
        self, degrees: tuple[int, int], units: list[str], kept: int, dtypes: tuple[str, str], on_gpu: bool
    ) -> None:
        settings = self._settings
        when = "every microbatch" if self._reduces_every_microbatch else "once a step"
        if self._microbatches > 1 and not self._reduces_every_microbatch:
            when += "; each rank holds them whole until then (reduce_every_microbatch: true frees that memory)"
        gathered = dtypes[0]
        if self._update_fp8_scales:
            gathered += ", FP8 layers in FP8"
        if not on_gpu:
            gathered += "; mixed_precision does not apply on a CPU"
        rows = [
            ("Strategy", f"{settings.sharding_strategy}: {degrees[0]} × {degrees[1]} ranks (replicas × shards)"),
            ("Units", f"the root and {len(units)} more, of which {len(units) - kept} reshard after forward"),
            ("Weights", f"gathered in {gathered}"),
            ("Gradients", f"reduced in {dtypes[1]}, {when}"),
            *(("Unit", name) for name in units if settings.verbose),
        ]
        notice(table("FSDP", ("", ""), rows))


def _samples(batch: Any) -> int:
    return len(batch["input_ids"])
