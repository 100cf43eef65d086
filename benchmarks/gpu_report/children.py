"""Run each measurement in a process of its own, which a crash, a hang or the lack of memory ends alone."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Composer imports Transformer Engine if it can, and a broken install would take every child with it.
_WITHOUT_TE = (
    "import runpy, sys; sys.modules['transformer_engine'] = None; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if it was stopped."""
    output: str


def run_module(
    module: str, arguments: Sequence[object], seconds: float, hide_te: bool = False, python: str = sys.executable
) -> Ending:
    command = [python, *(["-c", _WITHOUT_TE] if hide_te else ["-m"]), module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"COLUMNS": "120", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
            if status is None:
                process.send_signal(signal.SIGINT)  # pytest then reports the tests that it did finish.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The compiler's workers too.
            process.wait()
        output.seek(0)
        return Ending(status, output.read())
