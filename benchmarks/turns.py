"""Time training processes from outside, by the line that each prints after a step.

A process is stopped after each step and continued for the next, so several can take turns on one machine: each has
all the cores while it runs, and all meet the same noise.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEP_LINE = re.compile(r"\[batch=\d+/\d+\]")
LOG_EVERY_STEP = ["progress_bar=false", "log_to_console=true", "console_log_interval=1ba"]


def our_command(steps: int, batch: int, length: int, *overrides: str) -> list[str]:
    """The shipped MPT-125M through the real train script, with every block checkpointed and compiled, and no FP8."""
    return [
        *(sys.executable, str(ROOT / "scripts/train.py"), str(ROOT / "yamls/mpt-125m.yaml"), *LOG_EVERY_STEP),
        *(f"max_duration={steps}ba", f"variables.max_seq_len={length}", "eval_loader=null", "scheduler.t_warmup=0ba"),
        *(f"global_train_batch_size={batch}", f"device_train_microbatch_size={batch}"),
        *("algorithms.fp8_ckpt.fp8.backend=none", "algorithms.fp8_ckpt.compile=true"),
        *("algorithms.fp8_ckpt.budget=null", *overrides),
    ]


class Run:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
        )
        self.output: list[str] = []

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        # Give it the chance to end by itself, which frees a streaming dataset's shared memory.
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)
        self.process.kill()

    def until(self, pattern: re.Pattern[str] = STEP_LINE) -> float:
        """Let the process run until it prints such a line. Returns the seconds that took."""
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        for line in self.process.stdout or ():
            self.output.append(line)
            if pattern.search(line):
                self.process.send_signal(signal.SIGSTOP)
                return time.perf_counter() - start
        raise SystemExit(f"{''.join(self.output[-40:])}\nThis run ended early: {self.process.args}")

    def peak_rss(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])


def spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
