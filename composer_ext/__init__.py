"""FP8 training with exact activation checkpointing for MosaicML Composer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from composer_ext.errors import ComposerExtError

if TYPE_CHECKING:
    from composer_ext.algorithm import FP8Checkpointing
    from composer_ext.callbacks.environment_check import EnvironmentCheck
    from composer_ext.callbacks.fp8_monitor import FP8Monitor
    from composer_ext.optim.adam_mini import AdamMini

__all__ = ["AdamMini", "ComposerExtError", "EnvironmentCheck", "FP8Checkpointing", "FP8Monitor"]

# Imported on first use, so that the checker runs where Composer cannot be imported.
_HOMES = {
    "AdamMini": "composer_ext.optim.adam_mini",
    "EnvironmentCheck": "composer_ext.callbacks.environment_check",
    "FP8Checkpointing": "composer_ext.algorithm",
    "FP8Monitor": "composer_ext.callbacks.fp8_monitor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
