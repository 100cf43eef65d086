"""On SIGTERM or SIGUSR1 to any rank, all ranks leave the training loop after the same batch."""

from collections.abc import Callable
from functools import partial

from composer import Callback, Event, Logger, State
from torch.distributed.fsdp import FSDPModule

from composer_ext.train.saving.poll import ANSWERED, ASKING, Poll
from composer_ext.train.signals import StopSignals

# Composer evaluates between the two.
_CHECKPOINT_AFTER = {Event.BATCH_END: Event.BATCH_CHECKPOINT, Event.EPOCH_END: Event.EPOCH_CHECKPOINT}


class Preempted(Exception):
    """Raised by every rank between two batches. The state is then as at a checkpoint.

    If it cuts an evaluation short, `skipped` is the checkpoint event that would have followed, if any.
    """

    def __init__(self, signal_number: int, in_evaluation: bool, skipped: Event | None) -> None:
        super().__init__(signal_number, in_evaluation, skipped)
        self.signal_number, self.in_evaluation, self.skipped = signal_number, in_evaluation, skipped


class StopWhenPreempted(Callback):
    """It raises, since `State.stop_training` would make the run look finished, and evaluate it before the save."""

    def __init__(self, signals: StopSignals) -> None:
        self._signals, self._poll = signals, Poll()
        self._to_come: Event | None = None
        self._leave_evaluation: Callable[[], None] = lambda: None

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._signals.defer()  # Until now there was nothing to lose.
        elif event in _CHECKPOINT_AFTER:
            self._to_come = _CHECKPOINT_AFTER[event]
        elif event == self._to_come:
            self._to_come = None
        elif event == Event.EVAL_BEFORE_ALL:  # An interval such as 0.5dur goes by the loader's length.
            self._leave_evaluation = partial(
                state.set_dataloader, state.dataloader, state.dataloader_label, state.dataloader_len or -1
            )
        elif event in ASKING:
            self._poll.ask(state, self._signals.received)
        elif event in ANSWERED and (number := self._poll.largest):
            if in_evaluation := event == Event.EVAL_BATCH_START:
                # An evaluation can outlast the time until SIGKILL, so it is cut short. It leaves some weights gathered.
                self._leave_evaluation()
                for module in state.model.modules():
                    if isinstance(module, FSDPModule):
                        module.reshard()
            raise Preempted(number, in_evaluation, self._to_come)
