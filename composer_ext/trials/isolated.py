"""Run the probe or the rehearsal in a child process, where a crash or a hang is only a finding."""

import importlib
import os
import pickle
import sys
import tempfile
from pathlib import Path

from composer_ext.config.run import RunConfig
from composer_ext.environment.facts import TE
from composer_ext.environment.findings import Finding, from_error
from composer_ext.environment.imports import hide
from composer_ext.environment.isolation import excerpt, run_python
from composer_ext.errors import ComposerExtError
from composer_ext.options import Options

_LIMIT_SECONDS = 1800
_IDS = {"probe": "probe-run", "rehearse": "rehearsal"}
# A trial is one process, even when the check runs inside a job's allocation.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_START = "import sys; sys.path[:] = sys.argv[2:]; from composer_ext.trials.isolated import serve; serve(sys.argv[1])"


def run_trial(name: str, config: RunConfig, options: Options, *, hide_te: bool) -> list[Finding]:
    """What `composer_ext.trials.<name>.<name>(config, options, scratch)` finds."""
    with tempfile.TemporaryDirectory(prefix=f"composer-ext-{name}-") as scratch:
        Path(scratch, "request").write_bytes(pickle.dumps((name, config, options, hide_te)))
        ending = run_python(["-c", _START, scratch, *map(str, sys.path)], _LIMIT_SECONDS)
        result = Path(scratch, "result")
        if result.exists():
            return pickle.loads(result.read_bytes())
    fix = "Run `composer-ext check` without the trial, and mend what it finds."
    return [Finding(_IDS[name], "error", f"The {name} run stopped: {ending}.", fix)]


def serve(scratch: str) -> None:
    """The child's side."""
    name, config, options, hide_te = pickle.loads(Path(scratch, "request").read_bytes())
    for variable in _RANK_VARIABLES:
        os.environ.pop(variable, None)
    if hide_te:
        hide(TE)
    try:
        trial = getattr(importlib.import_module(f"composer_ext.trials.{name}"), name)
        findings = trial(config, options, Path(scratch))
    except Exception as error:
        findings = [failure(_IDS[name], f"The {name} run failed.", error)]
    Path(scratch, "result").write_bytes(pickle.dumps(findings))
    os._exit(0)  # A library's thread could block the teardown.


def failure(finding_id: str, what: str, error: Exception) -> Finding:
    if isinstance(error, ComposerExtError):
        found = from_error(finding_id, error)
        return Finding(finding_id, "error", f"{what} {found.message}", found.fix)
    message = f"{what} {type(error).__name__}: {excerpt(str(error))}"
    return Finding(
        finding_id, "error", message, "Mend any other finding first. `composer-ext train` shows the traceback."
    )
