"""What the signals that end a run do to this process, and to those that it starts. Nothing here imports torch.

SLURM and torchrun signal every process of a job, and a launcher that is signalled passes SIGTERM on to its ranks. So
one preemption can reach a rank twice, and it reaches the loader's workers, which the rank needs until it has saved.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn, Self

from composer_ext.console import notice

PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1)
_ALL = (signal.SIGINT, *PREEMPTIONS)
# Signals that come within this time of the first are the same request, passed on.
SECONDS_OF_ONE_REQUEST = 2.0


class StopSignals:
    """Within this context a signal exits, with clean-up. After `defer`, a preemption only sets `received`.

    A second request ends the process with no clean-up.
    """

    def __init__(self) -> None:
        self.received = 0
        self._deferring = self._exiting = False

    def defer(self) -> None:
        self._deferring = True

    def exit(self, number: int) -> NoReturn:
        """With the status that a shell gives to a process which that signal has killed."""
        self.received, self._exiting = number, True
        sys.exit(128 + number)

    def __enter__(self) -> Self:
        self._handlers_before = {number: signal.signal(number, self._handle) for number in _ALL}
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._wakeup_before = signal.set_wakeup_fd(self._writer)
        threading.Thread(target=self._watch, args=(reader,), name="second-signal", daemon=True).start()
        _forks.shielded = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._exiting:
            notice(f"Stopped by {'Ctrl-C' if self.received == signal.SIGINT else signal.Signals(self.received).name}.")
            sys.exit(128 + self.received)  # Again, since a library may have caught the first and raised its own error.
        if not self.received:  # Otherwise the launcher's signal may still be on its way.
            _forks.shielded = False
            signal.set_wakeup_fd(self._wakeup_before)
            os.write(self._writer, b"\0")
            os.close(self._writer)
            for number, handler in self._handlers_before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
            # The loader's workers get Ctrl-C too, and torch's handler would raise when they end.
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._deferring and number != signal.SIGINT:
            self.received = self.received or number
        elif not self._exiting:
            self.exit(number)

    def _watch(self, reader: int) -> None:
        """Python runs no handler while the main thread waits in a collective, but it does write the signal here."""
        first = None
        while (number := os.read(reader, 1)) != b"\0":
            if number[0] not in _ALL:
                continue
            first = first or time.monotonic()
            if time.monotonic() - first > SECONDS_OF_ONE_REQUEST:
                os.write(2, b"Stopped at once by a second signal. The last whole checkpoint is as it was.\n")
                os._exit(128 + number[0])
        os.close(reader)


@contextmanager
def shielding_subprocesses() -> Iterator[None]:
    """A program that this thread starts in here, such as a checkpoint's compressor, outlives a preemption."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTIONS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Forks:
    """While `shielded`, a forked process, such as a loader's worker, takes a preemption's signal from its parent only.

    It can't just ignore SIGTERM: that is how its parent ends it. The signals are blocked from before the fork, since a
    `worker_init_fn` would run only after torch has put its own handler in place.
    """

    shielded = False

    def __init__(self) -> None:
        self._thread = threading.local()
        os.register_at_fork(before=self._before, after_in_parent=self._in_parent, after_in_child=self._in_child)

    def _before(self) -> None:
        self._thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTIONS if self.shielded else ())

    def _in_parent(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._thread.mask)

    def _in_child(self) -> None:
        if self.shielded:
            signal.set_wakeup_fd(-1)  # The parent would count this process's signals as its own.
            threading.Thread(target=self._wait_for_parent, daemon=True).start()

    def _wait_for_parent(self) -> None:
        while signal.sigwaitinfo(PREEMPTIONS).si_pid != os.getppid():
            pass
        os._exit(0)  # As torch's workers do, so that the loader reports no failure.


_forks = _Forks()
