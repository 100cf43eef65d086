"""On SIGTERM or SIGUSR1 to any rank, all ranks leave the training loop after the same batch."""

from composer import Callback, Event, Logger, State
from torch.distributed.fsdp import FSDPModule

from composer_ext.train.saving.poll import ANSWERED, ASKING, Poll
from composer_ext.train.signals import StopSignals


class Preempted(Exception):
    """Raised by every rank between two batches. The state is then as at a checkpoint."""

    def __init__(self, signal_number: int, in_evaluation: bool) -> None:
        super().__init__(signal_number, in_evaluation)
        self.signal_number, self.in_evaluation = signal_number, in_evaluation


class StopWhenPreempted(Callback):
    """It raises, since `State.stop_training` would make the run look finished, and evaluate it before the save."""

    def __init__(self, signals: StopSignals) -> None:
        self._signals, self._poll = signals, Poll()

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._signals.defer()  # Until now there was nothing to lose.
        elif event in ASKING:
            self._poll.ask(state, self._signals.received)
        elif event in ANSWERED and (number := self._poll.largest):
            # An evaluation can outlast the time until SIGKILL, so it is cut short. It leaves some weights gathered.
            for module in state.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
            raise Preempted(number, event == Event.EVAL_BATCH_START)
