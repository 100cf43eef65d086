"""What the children of scripts/gpu_report.py share: how a run is timed, and the line that reports it."""

import json
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def figures(ends: Sequence[float], tokens_per_step: float) -> dict[str, Any]:
    """`ends` has the time before the first timed step, and after each."""
    seconds = [end - start for start, end in pairwise(ends)]
    step = statistics.median(seconds)
    return {
        "status": "ok",
        "tokens_per_second": tokens_per_step / step,
        "spread": (max(seconds) - min(seconds)) / step,
        "peak_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
    }


def report(file: Path, **fields: Any) -> None:
    """One line at a time, so that a child that dies later keeps what it had measured."""
    with file.open("a", encoding="utf-8") as lines:
        print(json.dumps(fields), file=lines)
