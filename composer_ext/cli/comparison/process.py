"""Run one variant in processes of its own, so that none inherits another's memory, compiled code or crash."""

import os
import pickle
import re
import signal
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from composer_ext.environment.facts import TE
from composer_ext.environment.imports import hide
from composer_ext.environment.isolation import excerpt, run_python
from composer_ext.errors import ComposerExtError
from composer_ext.train.config.run import RunConfig

Status = Literal["ok", "out of memory", "failed", "not run"]

_START = "import sys; sys.path[:] = sys.argv[2:]; from composer_ext.cli.comparison.process import serve; serve()"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED|MemoryError", re.IGNORECASE)


@dataclass(frozen=True)
class Measurement:
    status: Status
    message: str = ""
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    """Of the steps after the warm-up."""
    tokens_per_step: float = 0
    flops_per_step: float = 0
    """On one device, without recomputation."""
    peak_bytes: int | None = None
    parameters: int = 0
    microbatch: int = 0


def measure_apart(config: RunConfig, steps: int, world_size: int, hide_te: bool, seconds: int) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="composer-ext-compare-") as scratch:
        Path(scratch, "request").write_bytes(pickle.dumps((config, steps, hide_te, seconds)))
        arguments = ["-c", _START, scratch, *map(str, sys.path)]
        if world_size > 1:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
            arguments = [*launcher, f"--nproc-per-node={world_size}", sys.executable, "-P", *arguments]
        ending = run_python(arguments, seconds + 60)
        ranks = [pickle.loads(file.read_bytes()) for file in sorted(Path(scratch).glob("*.result"))]
    # One rank's lack of memory is what the others fail of.
    for status in ("out of memory", "failed"):
        if found := [rank for rank in ranks if rank.status == status]:
            return found[0]
    if len(ranks) == world_size:
        return replace(ranks[0], peak_bytes=max(rank.peak_bytes or 0 for rank in ranks) or None)
    if f"({signal.strsignal(signal.SIGKILL)})" in ending:
        return Measurement("out of memory", "The process was killed, as Linux does when the host's memory runs out.")
    if f"({signal.strsignal(signal.SIGALRM)})" in ending:
        return Measurement("not run", f"It did not finish in {seconds} s.")
    return Measurement("failed", f"It stopped: {ending}.")


def serve() -> None:
    """The child's side."""
    scratch = Path(sys.argv[1])
    config, steps, hide_te, seconds = pickle.loads((scratch / "request").read_bytes())
    signal.alarm(seconds)  # Each rank ends itself, since killing the launcher would leave them running.
    if hide_te:
        hide(TE)
    try:
        from composer_ext.cli.comparison.steps import measure

        result = measure(config, steps)
    except Exception as error:
        text = str(error) if isinstance(error, ComposerExtError) else f"{type(error).__name__}: {error}"
        result = Measurement("out of memory" if _OUT_OF_MEMORY.search(text) else "failed", excerpt(text))
    partial = scratch / f"{os.environ.get('RANK', '0')}.partial"
    partial.write_bytes(pickle.dumps(result))
    partial.rename(partial.with_suffix(".result"))
    os._exit(result.status != "ok")  # A failure makes the launcher end the other ranks.
