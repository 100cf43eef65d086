"""`FP8Checkpointing`: Composer's events, when FP8 is on, and Composer's own FSDP settings."""

from composer_ext.algorithm.fp8_checkpointing import FP8Checkpointing

__all__ = ["FP8Checkpointing"]
