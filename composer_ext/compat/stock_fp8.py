"""How to recognise TE's layers, and who checkpoints them, in a run on Composer's own `amp_fp8`."""

from composer.utils import FSDP2Config, FSDPConfig
from torch import nn

# torch's checkpoint wrapper is in a private package.
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.utils.checkpoint import checkpoint


def is_te_layer(module: nn.Module) -> bool:
    """TE's base class is private, and TE may not be importable. Each of its layers holds its scales here."""
    return hasattr(module, "fp8_meta")


def wraps_torch_checkpoint(module: nn.Module) -> bool:
    """Composer also uses torch's wrapper to call TE's checkpoint, so the function inside decides."""
    return isinstance(module, CheckpointWrapper) and module.checkpoint_fn.func is checkpoint


def reentrant_and_by_te(config: FSDPConfig | FSDP2Config | None) -> tuple[bool, bool]:
    """How Composer's own activation checkpointing would run. Only its FSDP1 has either setting."""
    if isinstance(config, FSDPConfig):
        return config.activation_checkpointing_reentrant, config.te_checkpoint_wrapper
    return False, False
