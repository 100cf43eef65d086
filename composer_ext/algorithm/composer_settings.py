"""Do in Composer's place what its own settings ask of FP8 and checkpointing, so that nothing is wrapped twice."""

import copy
from collections.abc import Mapping
from typing import Any

from composer.core import Precision, State
from composer.utils import FSDP2Config, FSDPConfig
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from composer_ext.compat.composer import has_fsdp_policy, is_compiled_whole, mark_fsdp_unit, set_precision_config
from composer_ext.core.transform import Applied
from composer_ext.errors import ComposerExtError, warn

_CHECKPOINTING = ("activation_checkpointing", "activation_cpu_offload", "te_checkpoint_wrapper", "te_shard_fp8_weight")


def take_fsdp_settings(state: State) -> dict[str, Any]:
    """What the user wrote in Composer's FSDP config. Its checkpointing is turned off."""
    config = state.fsdp_config
    if config is None:
        return {}
    # FSDP1's config holds only the keys that were given. FSDP2's holds its defaults too, which are all false.
    given = {key: value for key, value in vars(config).items() if value or isinstance(config, FSDPConfig)}
    if given.get("te_shard_fp8_weight"):
        warn(
            "`te_shard_fp8_weight` is left off: fp8_ckpt's layers hold no FP8 weight for it to shard.",
            id="te-shard-fp8-weight-unused",
        )
    config = copy.copy(config)
    vars(config).update(dict.fromkeys(vars(config).keys() & _CHECKPOINTING, False))
    state.fsdp_config = config
    return given


def take_precision_config(state: State) -> dict[str, Any] | None:
    """Composer would build a recipe of its own from it, and fail on a format given by name."""
    config = state.precision_config
    set_precision_config(state, None)
    return config


def warn_if_compiled_whole(state: State, applied: Applied) -> None:
    if applied.regions and applied.options.compile_keywords is None and is_compiled_whole(state):
        warn(
            "The Trainer's `compile_config` does not reach checkpointed blocks. Give it to fp8_ckpt as `compile`.",
            id="compile-config-unused",
        )


def mark_fsdp_units(model: nn.Module, units: Mapping[str, nn.Module] | None, blocks: Mapping[str, nn.Module]) -> None:
    """Tell Composer's FSDP what to wrap: `units`, or else the blocks where the model has no policy of its own."""
    if units is None:
        if any(map(has_fsdp_policy, model.modules())):
            return
        units = blocks
    for block in blocks.values():
        for module in block.modules():
            mark_fsdp_unit(module, module in units.values())


def refuse_inexact_nesting(state: State, applied: Applied) -> None:
    """Under each of Composer's ways to train on several ranks, one checkpoint mode can go wrong."""
    config, reentrant = state.fsdp_config, applied.options.checkpoint.reentrant
    regions = [region.module for region in applied.regions]
    if isinstance(state.model, DistributedDataParallel) and state.model.find_unused_parameters:
        if reentrant and any(parameter.requires_grad for region in regions for parameter in region.parameters()):
            raise ComposerExtError(
                "DDP can't look for unused parameters inside a reentrant checkpoint.",
                "An algorithm such as `layer_freezing` has asked it to, and it would take them all for unused.",
                "Set `checkpoint.reentrant: false`.",
                id="reentrant-hides-parameters",
            )
    elif isinstance(config, FSDPConfig) and reentrant:
        wrappers = [module for module in state.model.modules() if isinstance(module, FullyShardedDataParallel)]
        units = {wrapper.module for wrapper in wrappers}
        if not all(_weights_stay_within(region, units) for region in regions):
            raise ComposerExtError(
                "Under FSDP1, a reentrant checkpoint must hold whole FSDP units, and one does not.",
                "Its backward is a pass of its own, after which FSDP1 frees weights that the rest still needs.",
                "Set `checkpoint.reentrant: false`, or make each checkpointed module a unit with `fsdp_units`.",
                id="reentrant-splits-unit",
            )
    elif type(config) is FSDP2Config and not reentrant:  # Not its subclass: our own sharding casts no inputs.
        casts = state.precision != Precision.FP32 and str(config.mixed_precision).upper() != "FULL"
        inner = (module for region in regions for module in region.modules() if module is not region)
        if casts and any(isinstance(module, FSDPModule) for module in inner):
            raise ComposerExtError(
                "Under Composer's FSDP2 with mixed precision, a unit can't lie inside a non-reentrant checkpoint.",
                "FSDP2 casts a unit's inputs in forward but not in the recompute, so the two could differ.",
                "Set `checkpoint.reentrant: true`, or make whole blocks the units.",
                id="unit-inside-checkpoint",
            )


def _weights_stay_within(module: nn.Module, units: set[nn.Module]) -> bool:
    """Whether every weight under `module` belongs to a unit that is no larger than it."""
    if module in units or isinstance(module, FullyShardedDataParallel):
        return True
    has_own = next(module.parameters(recurse=False), None) is not None
    return not has_own and all(_weights_stay_within(child, units) for child in module.children())
