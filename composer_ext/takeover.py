"""Do in Composer's place what its own FSDP settings ask of checkpointing, so that nothing is wrapped twice."""

import copy
from collections.abc import Mapping
from typing import Any

from composer.core import State
from composer.utils import FSDPConfig
from torch import nn

from composer_ext.errors import warn

_CHECKPOINTING = ("activation_checkpointing", "activation_cpu_offload", "te_checkpoint_wrapper", "te_shard_fp8_weight")


def take_fsdp_settings(state: State) -> dict[str, Any]:
    """What the user wrote in Composer's FSDP config. Its checkpointing is turned off."""
    config = state.fsdp_config
    if config is None:
        return {}
    # FSDP1's config holds only the keys that were given. FSDP2's holds its defaults too, which are all false.
    given = {key: value for key, value in vars(config).items() if value or isinstance(config, FSDPConfig)}
    if given.get("te_shard_fp8_weight"):
        warn("`te_shard_fp8_weight` is left off: fp8_ckpt's layers hold no FP8 weight for it to shard.")
    config = copy.copy(config)
    vars(config).update(dict.fromkeys(vars(config).keys() & _CHECKPOINTING, False))
    state.fsdp_config = config
    return given


def mark_fsdp_units(model: nn.Module, units: Mapping[str, nn.Module] | None, blocks: Mapping[str, nn.Module]) -> None:
    """Tell Composer's FSDP what to wrap: `units`, or else the blocks where the model has no policy of its own."""
    if units is None:
        if any(hasattr(module, "fsdp_wrap_fn") or hasattr(module, "_fsdp_wrap") for module in model.modules()):
            return
        units = blocks
    for block in blocks.values():
        for module in block.modules():
            # Composer's documented mark, which both of its FSDPs put before `fsdp_wrap_fn`.
            vars(module)["_fsdp_wrap"] = module in units.values()
