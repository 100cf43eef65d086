"""One run, from start to a clean end."""

from contextlib import ExitStack
from datetime import timedelta

import torch.distributed
from composer import Callback, Trainer

from composer_ext.callbacks.divergence import StopOnDivergence
from composer_ext.console import notice
from composer_ext.errors import warn
from composer_ext.train.build import build_trainer
from composer_ext.train.config.run import RunConfig
from composer_ext.train.export.in_run import export_if_missing, export_now
from composer_ext.train.saving.base import save_now
from composer_ext.train.saving.preemption import Preempted, StopWhenPreempted
from composer_ext.train.signals import StopSignals


def run(config: RunConfig) -> Trainer:
    """Train as the config says, and return the closed Trainer. A signal makes it raise SystemExit."""
    owns_process_group = not torch.distributed.is_initialized()
    with StopSignals() as signals:
        callbacks: list[Callback] = [StopWhenPreempted(signals)]
        if "fp8_monitor" not in config.callbacks:  # That stops a diverged run itself, or skips the batch if told to.
            callbacks.append(StopOnDivergence())
        with ExitStack() as cleanup:
            trainer = build_trainer(config, callbacks=callbacks)
            # Not `trainer.close`, which ends in a barrier: a rank that has failed would wait there, and not say why.
            cleanup.callback(trainer.engine.close)
            signal_number = _fit(config, trainer)
        # Only if nothing has failed: with a peer gone, NCCL can wait here for ever. After a preemption, the first rank
        # to exit makes its launcher end the others, so none exits before all have closed their loggers.
        if owns_process_group and torch.distributed.is_initialized():
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        if signal_number:
            signals.exit(signal_number)
    return trainer


def _fit(config: RunConfig, trainer: Trainer) -> int | None:
    """Returns the number of the signal that has stopped the run, if one has."""
    state = trainer.state
    start = state.timestamp
    if config.only_hf_checkpoint:
        export_now(state)
        if not config.only_composer_checkpoint:
            return None
    if config.only_composer_checkpoint:
        save_now(trainer)
        notice("Saved a checkpoint without training, as only_composer_checkpoint asks.")
        return None
    if state.max_duration is not None and start >= state.max_duration:
        notice(f"Nothing to train: the checkpoint has reached max_duration, {config.max_duration}.")
        export_if_missing(config, state)
        return None
    try:
        if start.batch.value:
            notice(f"Resuming after batch {start.batch.value}.")
        elif config.eval_first and state.evaluators:
            trainer.eval()
        trainer.fit()
    except Preempted as stop:
        if state.timestamp.batch > start.batch:
            _save_before_stopping(config, trainer, stop)
        if stop.skipped:  # An export may be due. The save comes first, since SIGKILL may not leave time for both.
            trainer.engine.run_event(stop.skipped)
        return stop.signal_number
    end = state.timestamp
    elapsed = timedelta(seconds=round((end.total_wct - start.total_wct).total_seconds()))
    notice(f"Trained to batch {end.batch.value}, {end.token.value:,} tokens, in {elapsed}.")
    return None


def _save_before_stopping(config: RunConfig, trainer: Trainer, stop: Preempted) -> None:
    batch = trainer.state.timestamp.batch.value
    if not config.save_folder:
        warn(f"The run stops after batch {batch}, and has no `save_folder` to save to.", id="stopped-unsaved")
        return
    save_now(trainer)
    notice(f"Saved a checkpoint after batch {batch}. With `autoresume: true`, the run goes on from there.")
    if stop.in_evaluation:
        warn(f"The evaluation after batch {batch} was cut short, and a resume does not repeat it.", id="eval-cut-short")
