"""`progress_bar: true`: a live bar on a terminal, and a short line now and then, which also suits a log file."""

import time
from datetime import timedelta
from typing import Any

import torch
from composer import Logger, State, Timestamp
from composer.loggers import LoggerDestination
from composer.utils import dist
from rich import progress

from composer_ext.console import console
from composer_ext.core.sizes import format_size

_LINES_A_RUN = 10
_MOST_SECONDS_BETWEEN_LINES = 60


class Progress(LoggerDestination):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._console.quiet = dist.get_global_rank() != 0
        self._bar: progress.Progress | None = None
        self._metrics: dict[str, float] = {}
        self._printed = Timestamp()  # Where the run was at the last line.
        self._printed_at = 0.0
        self._printed_share = 0.0

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._metrics.update(metrics)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._printed, self._printed_at, self._printed_share = state.timestamp, -float("inf"), _share_done(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        share, loss = _share_done(state), self._metrics["loss/train/total"]
        next_tenth = int(share * _LINES_A_RUN + 1e-9) > int(self._printed_share * _LINES_A_RUN + 1e-9)
        if next_tenth or time.monotonic() - self._printed_at > _MOST_SECONDS_BETWEEN_LINES:
            self._console.print(self._line(state, share, loss), soft_wrap=True)
            self._printed, self._printed_at, self._printed_share = state.timestamp, time.monotonic(), share
        if self._bar is None and self._console.is_terminal:
            self._bar = progress.Progress(console=self._console, transient=True)
            self._bar.add_task("", total=1)
            self._bar.start()
        if self._bar is not None:
            description = f"batch {state.timestamp.batch.value}  loss {loss:.3f}"
            self._bar.update(self._bar.task_ids[0], completed=share, description=description)

    def eval_end(self, state: State, logger: Logger) -> None:
        prefix = f"metrics/{state.dataloader_label}/"
        figures = [f"{key.removeprefix(prefix)} {float(it):.3f}" for key, it in self._metrics.items() if prefix in key]
        self._console.print(f"{state.dataloader_label} at batch {state.timestamp.batch.value}: {', '.join(figures)}")

    def fit_end(self, state: State, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _line(self, state: State, share: float, loss: float) -> str:
        now, before = state.timestamp, self._printed
        seconds = max((now.total_wct - before.total_wct).total_seconds(), 1e-6)
        cells = [f"{share:4.0%}", f"batch {now.batch.value:>5}", f"loss {loss:.3f}"]
        cells += [f"lr {state.optimizers[0].param_groups[0]['lr']:.2e}"]
        cells += [f"{(now.token.value - before.token.value) / seconds:,.0f} tokens/s"]
        if state.device.name == "gpu":
            cells += [f"peak {format_size(torch.cuda.max_memory_allocated())}"]
        # The first batch says little about the rest: it compiles and warms up.
        if self._printed_share < share < 1 and self._printed_at > -float("inf"):
            cells += [f"{timedelta(seconds=round(seconds * (1 - share) / (share - self._printed_share)))} left"]
        return "  ".join(cells)


def _share_done(state: State) -> float:
    total, now = state.max_duration, state.timestamp
    assert total is not None
    done = now.get(total.unit).value
    if total.unit.value == "ep" and state.dataloader_len:
        done += now.batch_in_epoch.value / state.dataloader_len.value
    return min(done / total.value, 1.0)
