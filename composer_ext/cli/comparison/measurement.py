"""What a few training steps of one variant gave."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "out of memory", "failed", "not run"]


@dataclass(frozen=True)
class Measurement:
    status: Status
    message: str = ""
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    """Of the steps after the warm-up."""
    tokens_per_step: float = 0
    flops_per_step: float = 0
    """On one device, without recomputation."""
    peak_bytes: int | None = None
    parameters: int = 0
    microbatch: int = 0
