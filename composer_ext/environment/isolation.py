"""Run Python in a child process, so that a crash or a hang there is a message here."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from composer_ext.environment.redaction import redact


def run_python(arguments: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> str:
    """Run the child to its end, and say how it ended. This matters only if it left no result."""
    # A file, not a pipe: a process that the child started could hold a pipe open for ever.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-P", *arguments]
        try:
            code = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=seconds, env=variables
            )
        except subprocess.TimeoutExpired:
            return f"it did not finish in {seconds:g} s"
        output.seek(0)
        lines = output.read().strip().splitlines()
    if stuck := [index for index, line in enumerate(lines) if line.startswith("Timeout (")]:
        frames = [line.strip() for line in lines[stuck[-1] :] if line.startswith("  File")]
        return excerpt(f"it hangs at {frames[0]}" if frames else "it hangs")
    how = f"was killed ({signal.strsignal(-code.returncode)})" if code.returncode < 0 else f"exited ({code.returncode})"
    return excerpt(f"the process {how}" + (f" after printing: {' '.join(lines[-2:])}" if lines else ""))


def excerpt(text: str) -> str:
    """Another program's words, on one line, without secrets or control characters, and cut short."""
    words = "".join(letter if letter.isprintable() else " " for letter in redact(text, foreign=True)).split()
    line = " ".join(words)
    return line if len(line) <= 600 else f"{line[:400]} … {line[-200:]}"
