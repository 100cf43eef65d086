"""Train for a few steps in this process, and time them."""

import re
import time
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Logger, State

from composer_ext.cli.comparison.measurement import Measurement
from composer_ext.train.build import build_trainer
from composer_ext.train.config.run import RunConfig

# The first step compiles and allocates the optimizer's state, and the second is the first to run beside that state.
WARM_UP_STEPS = 2


class _Stopwatch(Callback):
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.losses: list[float] = []
        self.ends: list[float] = []
        self.flops = 0

    def after_dataloader(self, state: State, logger: Logger) -> None:
        model: Any = getattr(state.model, "module", state.model)
        self.flops += model.flops_per_batch(state.batch)

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.device.name == "gpu":
            torch.cuda.synchronize()
            if len(self.ends) == WARM_UP_STEPS - 1:
                torch.cuda.reset_peak_memory_stats()
        self.ends.append(time.perf_counter())
        self.losses.append(state.total_loss_dict["loss/train/total"])
        # Stopping, not a shorter max_duration, so that these steps have the real run's learning rates.
        if len(self.ends) == self.steps:
            state.stop_training()


def measure(config: RunConfig, steps: int) -> Measurement:
    stopwatch = _Stopwatch(steps)
    trainer = build_trainer(config, callbacks=[stopwatch])
    trainer.fit()
    trainer.close()  # Not after a failure: it ends in a barrier, which the other ranks would never reach.
    state, losses, ends = trainer.state, stopwatch.losses, stopwatch.ends
    if len(ends) <= WARM_UP_STEPS:
        return Measurement("failed", f"max_duration ended the run after {len(ends)} steps, before any was timed.")
    if not all(map(isfinite, losses)):
        return Measurement("failed", "The loss is not finite.")
    return Measurement(
        "ok",
        losses=losses,
        step_seconds=[ends[step] - ends[step - 1] for step in range(WARM_UP_STEPS, len(ends))],
        tokens_per_step=int(state.timestamp.token) / len(ends),
        flops_per_step=stopwatch.flops / len(ends),
        peak_bytes=torch.cuda.max_memory_allocated() if state.device.name == "gpu" else _peak_resident_bytes(),
        parameters=sum(parameter.numel() for parameter in state.model.parameters()),
        microbatch=int(state.device_train_microbatch_size or 0),
    )


def _peak_resident_bytes() -> int | None:
    """Not getrusage's figure, which starts from the parent's."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None
