"""Call a function in a child process, so that a crash or a hang there is a message here."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_ext.environment.redaction import redact
from composer_ext.errors import ComposerExtError

# A child is a job of its own, even when this process runs inside a job's allocation.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_SECONDS_TO_START = 60


@dataclass(frozen=True)
class Raised:
    """An exception, or a process's sudden end, as plain data."""

    text: str
    importing: tuple[str, ...] = ()
    """The files of the modules whose import was under way, the innermost first."""
    absent_module: str | None = None
    ours: ComposerExtError | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        ours = None
        if isinstance(error, ComposerExtError):
            ours = ComposerExtError(error.problem, error.cause, error.fix, id=error.id)
        text = str(ours) if ours else _one_line(error)
        # transformers, for one, wraps a failed import in an error that says less.
        root = error
        while root.__cause__:
            root = root.__cause__
        if not ours and str(root) not in text:
            text += f" That came from {_one_line(root)}"
        frames = [frame.f_code for frame, _ in traceback.walk_tb(root.__traceback__)]
        files = [code.co_filename for code in frames if code.co_name == "<module>"]
        if isinstance(root, SyntaxError) and root.filename:
            files.append(root.filename)
        return cls(text, tuple(reversed(files)), root.name if isinstance(root, ModuleNotFoundError) else None, ours)


@dataclass(frozen=True)
class Outcome:
    values: list[list[Any]]
    """For each rank, what the function returned or yielded. If it raised, a `Raised` comes last."""
    ending: Raised
    """How the process ended. This matters only where a value is lacking."""
    killed: bool = False
    timed_out: bool = False

    def padded(self) -> list[Any]:
        """The first rank's values, and then the ending, which stands for the first value that never came."""
        return [*self.values[0], self.ending]


def call_in_child(
    function: str,
    *arguments: object,
    seconds: int,
    ranks: int = 1,
    hidden: Collection[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Outcome:
    """Call `module:function` on each of `ranks` new processes, in which the `hidden` modules can't be imported.

    What a generator has yielded is kept if its process dies later.
    """
    with tempfile.TemporaryDirectory(prefix="composer-ext-") as folder:
        scratch = Path(folder)
        # The arguments are unpickled apart, once the child has this search path.
        request = (list(map(str, sys.path)), list(hidden), seconds, function, pickle.dumps(arguments))
        (scratch / "request").write_bytes(pickle.dumps(request))
        command = [sys.executable, "-P", str(Path(__file__).with_name("child.py")), folder]
        if ranks > 1:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
            command = [sys.executable, "-P", *launcher, f"--nproc-per-node={ranks}", *command]
        inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        start, status = time.monotonic(), 0
        # A file, not a pipe: a process that the child started could hold a pipe open for ever.
        with (scratch / "output").open("wb") as output, suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds + _SECONDS_TO_START,
                env=inherited | dict(variables or {}),
            ).returncode
        values = [_read_values(scratch / f"{rank}.values") for rank in range(ranks)]
        if time.monotonic() - start >= seconds:
            return Outcome(values, Raised(f"it did not finish in {seconds} s"), timed_out=True)
        printed = (scratch / "output").read_text(encoding="utf-8", errors="replace")
        return Outcome(values, _ending(status, printed), killed=status == -signal.SIGKILL)


def excerpt(text: str) -> str:
    """Another program's words, on one line, without secrets or control characters, and cut short."""
    words = "".join(letter if letter.isprintable() else " " for letter in redact(text, from_a_library=True)).split()
    line = " ".join(words)
    return line if len(line) <= 600 else f"{line[:400]} … {line[-200:]}"


def _read_values(file: Path) -> list[Any]:
    values = []
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), file.open("rb") as stream:
        while True:
            values.append(pickle.load(stream))
    return values


def _ending(status: int, printed: str) -> Raised:
    """faulthandler prints the stack after a crash, and when an import has made no progress."""
    own, *dump = re.split(r"^(Timeout \(|Fatal Python error: )", printed, maxsplit=1, flags=re.MULTILINE)
    # Other threads come first in a dump, and the main one last.
    stack = re.split(r"^(?:Current thread|Thread) 0x", "".join(dump), flags=re.MULTILINE)[-1]
    frames = re.findall(r'^  (File "(.*)", line .*)', stack, re.MULTILINE)
    files = tuple(file for frame, file in frames if frame.endswith("<module>"))
    if dump and dump[0].startswith("Timeout"):
        return Raised(f"it hangs at {frames[0][0]}" if frames else "it hangs", files)
    text = f"the process was killed ({signal.strsignal(-status)})" if status < 0 else f"the process exited ({status})"
    if lines := own.strip().splitlines():
        text += f" after printing: {' '.join(lines[-2:])}"
    return Raised(text, files)


def _one_line(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
