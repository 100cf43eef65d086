"""Run the probe or the rehearsal in a child process, where a crash or a hang is only a finding."""

import tempfile
from pathlib import Path

from composer_ext.core.options import Options
from composer_ext.environment.findings import Finding, from_error
from composer_ext.environment.imports import TE_MODULE
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.train.config.data import BYTES
from composer_ext.train.config.model import HFConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.hub import hub_file

_LIMIT_SECONDS = 1800
_IDS = {"probe": "probe-run", "rehearse": "rehearsal"}
_CACHE_VARIABLES = (
    *("COMPOSER_EXT_CACHE", "HF_HUB_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR"),  # torchmetrics imports matplotlib.
)


def run_trial(name: str, config: RunConfig, options: Options, *, hide_te: bool) -> list[Finding]:
    """What `composer_ext.cli.trials.<name>.<name>(config, options)` finds. All that it writes is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix=f"composer-ext-{name}-") as scratch:
        outcome = call_in_child(
            f"composer_ext.cli.trials.{name}:{name}",
            _from_hub_cache(config),
            options,
            seconds=_LIMIT_SECONDS,
            hidden=[TE_MODULE] if hide_te else [],
            variables={key: str(Path(scratch, key)) for key in _CACHE_VARIABLES} | {"TMPDIR": scratch},
        )
    result = outcome.padded()[0]
    if result is outcome.ending:
        fix = "Run `composer-ext check` without the trial, and mend what it finds."
        return [Finding(_IDS[name], "error", f"The {name} run stopped: {excerpt(result.text)}.", fix)]
    return [failure(_IDS[name], f"The {name} run failed.", result)] if isinstance(result, Raised) else result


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


def failure(finding_id: str, what: str, error: Exception | Raised) -> Finding:
    raised = error if isinstance(error, Raised) else Raised.of(error)
    if raised.ours:
        found = from_error(finding_id, raised.ours)
        return Finding(finding_id, "error", f"{what} {found.message}", found.fix)
    fix = "Mend any other finding first. `composer-ext train` shows the traceback."
    return Finding(finding_id, "error", f"{what} {excerpt(raised.text)}", fix)
