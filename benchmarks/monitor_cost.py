"""What fp8_monitor adds to a step at its default interval, in emulated FP8.

python -m benchmarks.monitor_cost

Two runs differ by more than the monitor costs, so one run is timed from within: the monitor's own events in every
step, and the extra time of a watched step spread over the interval.
"""

import time
from statistics import median

from composer import Callback, Event, Logger, State

from composer_ext import FP8Monitor
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import load_config

DEFAULT_INTERVAL, TIMED_INTERVAL, STEPS = 100, 4, 44


class Timed(Callback):
    def __init__(self) -> None:
        self.monitor = FP8Monitor(interval=TIMED_INTERVAL)
        self.own = [0.0] * (STEPS + 1)
        self.whole = [0.0] * (STEPS + 1)

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        step, start = int(state.timestamp.batch), time.perf_counter()
        self.monitor.run_event(event, state, logger)
        self.own[step] += time.perf_counter() - start
        if event == Event.BATCH_START:
            self.started = start
        elif event == Event.BATCH_END:
            self.whole[step - 1] = time.perf_counter() - self.started


def main() -> None:
    timed = Timed()
    overrides = [f"max_duration={STEPS}ba", "eval_loader=null", "progress_bar=false", "log_to_console=false"]
    overrides += ["algorithms.fp8_ckpt.fp8.backend=emulated"]
    build_trainer(load_config("quickstart", overrides), callbacks=[timed]).fit()
    steps = range(TIMED_INTERVAL, STEPS)
    plain = [step for step in steps if step % TIMED_INTERVAL]
    guard = median(timed.own[step] for step in plain)
    step = median(timed.whole[step] for step in plain) - guard
    watching = median(timed.whole[step] for step in steps if step not in plain) - step - guard
    print("| Step, ms | Guard, every step, ms | A watched step's extra, ms | Share at the default interval |")
    print("|---|---|---|---|")
    share = (guard + watching / DEFAULT_INTERVAL) / step
    print(f"| {1e3 * step:.1f} | {1e3 * guard:.2f} | {1e3 * watching:.1f} | {share:.2%} |")


if __name__ == "__main__":
    main()
