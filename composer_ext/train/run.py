"""One run, from start to a clean end."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import FrameType

import torch.distributed
from composer import Trainer

from composer_ext.callbacks.divergence import StopOnDivergence
from composer_ext.console import notice
from composer_ext.train.build import build_trainer
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.saver import save_now

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(config: RunConfig) -> Trainer:
    """Train as the config says, and return the closed Trainer."""
    owns_process_group = not torch.distributed.is_initialized()
    with _stopping_once(), ExitStack() as cleanup:
        # fp8_monitor stops such a run itself, or skips the batch if told to.
        trainer = build_trainer(config, callbacks=[] if "fp8_monitor" in config.callbacks else [StopOnDivergence()])
        # Not `trainer.close`, which ends in a barrier: a rank that has failed would wait there instead of saying why.
        cleanup.callback(trainer.engine.close)
        _fit(config, trainer)
    # Only after success: with a peer gone, NCCL can wait here for ever.
    if owns_process_group and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return trainer


def _fit(config: RunConfig, trainer: Trainer) -> None:
    state = trainer.state
    start = state.timestamp
    if config.only_composer_checkpoint:
        save_now(trainer)
        notice("Saved a checkpoint without training, as only_composer_checkpoint asks.")
        return
    if state.max_duration is not None and start >= state.max_duration:
        notice(f"Nothing to train: the checkpoint has reached max_duration, {config.max_duration}.")
        return
    if start.batch.value:
        notice(f"Resuming after batch {start.batch.value}.")
    elif config.eval_first and state.evaluators:
        trainer.eval()
    trainer.fit()
    end = state.timestamp
    elapsed = timedelta(seconds=round((end.total_wct - start.total_wct).total_seconds()))
    notice(f"Trained to batch {end.batch.value}, {end.token.value:,} tokens, in {elapsed}.")


@contextmanager
def _stopping_once() -> Iterator[None]:
    """Ctrl-C reaches every rank, and the launcher's SIGTERM follows at once: it must not break into the clean-up."""

    def stop(number: int, _: FrameType | None) -> None:
        if not stopped:
            stopped.append(signal.Signals(number))
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
            # The loader's workers get the signal too, and torch's handler would raise when they end.
            signal.signal(signal.SIGCHLD, lambda *_: None)
            sys.exit(128 + number)

    stopped: list[signal.Signals] = []
    before = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        if stopped:
            notice(f"Stopped by {'Ctrl-C' if stopped[0] == signal.SIGINT else stopped[0].name}.")
        else:
            for number, handler in before.items():
                signal.signal(number, handler)
