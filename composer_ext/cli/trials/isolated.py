"""Run the probe or the rehearsal in a child process, where a crash or a hang is only a finding."""

import importlib
import os
import pickle
import sys
import tempfile
from pathlib import Path

from composer_ext.core.options import Options
from composer_ext.environment.facts import TE
from composer_ext.environment.findings import Finding, from_error
from composer_ext.environment.imports import hide
from composer_ext.environment.isolation import excerpt, run_python
from composer_ext.errors import ComposerExtError
from composer_ext.train.config.data import BYTES
from composer_ext.train.config.model import HFConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.model_shapes import hub_file

_LIMIT_SECONDS = 1800
_IDS = {"probe": "probe-run", "rehearse": "rehearsal"}
# A trial is one process, even when the check runs inside a job's allocation.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_CACHE_VARIABLES = (
    *("COMPOSER_EXT_CACHE", "HF_HUB_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR"),  # torchmetrics imports matplotlib.
)
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from composer_ext.cli.trials.isolated import serve; serve(sys.argv[1])"
)


def run_trial(name: str, config: RunConfig, options: Options, *, hide_te: bool) -> list[Finding]:
    """What `composer_ext.cli.trials.<name>.<name>(config, options)` finds. All that it writes is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix=f"composer-ext-{name}-") as scratch:
        Path(scratch, "request").write_bytes(pickle.dumps((name, _from_hub_cache(config), options, hide_te)))
        variables = {key: value for key, value in os.environ.items() if key not in _RANK_VARIABLES}
        variables |= {key: str(Path(scratch, key)) for key in _CACHE_VARIABLES} | {"TMPDIR": scratch}
        ending = run_python(["-c", _START, scratch, *map(str, sys.path)], _LIMIT_SECONDS, variables)
        result = Path(scratch, "result")
        if result.exists():
            return pickle.loads(result.read_bytes())
    fix = "Run `composer-ext check` without the trial, and mend what it finds."
    return [Finding(_IDS[name], "error", f"The {name} run stopped: {ending}.", fix)]


def serve(scratch: str) -> None:
    """The child's side."""
    name, config, options, hide_te = pickle.loads(Path(scratch, "request").read_bytes())
    if hide_te:
        hide(TE)
    try:
        trial = getattr(importlib.import_module(f"composer_ext.cli.trials.{name}"), name)
        findings = trial(config, options)
    except Exception as error:
        findings = [failure(_IDS[name], f"The {name} run failed.", error)]
    Path(scratch, "result").write_bytes(pickle.dumps(findings))
    os._exit(0)  # A library's thread could block the teardown.


def _from_hub_cache(config: RunConfig) -> RunConfig:
    """The child's Hugging Face cache is empty, so point it at what the user's has. That also works offline."""
    tokenizer, model = config.tokenizer, config.model
    if tokenizer.name != BYTES:
        name = _cached(
            tokenizer.name, "tokenizer.json", tokenizer.kwargs.get("revision"), tokenizer.kwargs.get("cache_dir")
        )
        kwargs = {key: value for key, value in tokenizer.kwargs.items() if key != "cache_dir"}
        tokenizer = tokenizer.model_copy(update={"name": name, "kwargs": kwargs})
    if isinstance(model, HFConfig) and not model.trust_remote_code:
        folder = _cached(model.pretrained_model_name_or_path, "config.json")
        model = model.model_copy(update={"pretrained_model_name_or_path": folder})
    return config.model_copy(update={"tokenizer": tokenizer, "model": model})


def _cached(name: str, file: str, revision: str | None = None, cache: str | None = None) -> str:
    found = hub_file(name, file, revision, cache)
    return str(found.parent) if found else name


def failure(finding_id: str, what: str, error: Exception) -> Finding:
    if isinstance(error, ComposerExtError):
        found = from_error(finding_id, error)
        return Finding(finding_id, "error", f"{what} {found.message}", found.fix)
    message = f"{what} {type(error).__name__}: {excerpt(str(error))}"
    return Finding(
        finding_id, "error", message, "Mend any other finding first. `composer-ext train` shows the traceback."
    )
