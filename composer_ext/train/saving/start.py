"""Where a run starts from, settled before the model is built: a refusal then costs seconds."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer import Callback
from composer.utils import parse_uri, partial_format
from torch.optim import Optimizer

from composer_ext.train.config.checkpoint_names import MLFLOW_IDS, RANKS, placeholders
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.autoresume import require_whole
from composer_ext.train.saving.edits import EditedSettings, edits_between, recorded_settings, require_same_heads
from composer_ext.train.saving.ranks import from_first_rank
from composer_ext.train.saving.reading import decompressed
from composer_ext.train.saving.record import read_record
from composer_ext.train.saving.resume import Loading
from composer_ext.train.saving.saver import CheckpointSaver


@dataclass
class Start:
    """`keywords` are the Trainer's. `edits` are the differences from the checkpoint's record, if it has one."""

    keywords: dict[str, Any]
    saver: CheckpointSaver | None
    strict: bool
    edits: dict[str, str] | None = None

    def callbacks(self, optimizer: Optimizer) -> list[Callback]:
        loading = Loading(self.keywords.get("load_path"), self.saver, self.strict)
        return [*([self.saver] if self.saver else []), loading, EditedSettings(optimizer, self.edits)]


def find_start(config: RunConfig, on_failure: ExitStack, until_loaded: ExitStack) -> Start:
    """Lock the save folder, and choose and check a local checkpoint. What is in an object store is left to Composer."""
    keys = {key for key in RunConfig.model_fields if key.startswith(("save_", "load_"))} - {"save_in_background"}
    keywords = config.model_dump(include={*keys, "autoresume"}, exclude_none=True)
    keywords["save_latest_filename"] = config.latest_name
    saver = CheckpointSaver(config) if config.saves_locally else None
    start = Start(keywords, saver, config.load_strict_model_weights and not config.load_ignore_keys)
    # Composer makes up a missing name, and MLflow its ids, only later. The saver then opens the folder by itself.
    run_name = config.run_name or os.environ.get("COMPOSER_RUN_NAME") or os.environ.get("RUN_NAME")
    if saver:
        on_failure.callback(saver.unlock)
        if run_name and not set(MLFLOW_IDS) & {*placeholders(saver.folder)}:
            saver.open_folder(run_name)
    resumed = saver.resumes_from if saver else None
    if resumed:
        keywords |= {"autoresume": False, "load_weights_only": False, "load_ignore_keys": None}
    # Where Composer looks for the run's own checkpoint, it may never come to `load_path`.
    elif config.autoresume and not (saver and saver.is_open):
        return start
    if not (source := resumed or from_first_rank(lambda: _local_load_path(config, run_name))):
        return start
    if record := from_first_rank(lambda: read_record(source)):
        if not resumed:
            require_whole(source, record)
        edits = edits_between(record.settings, recorded_settings(config))
        if resumed or start.strict:
            require_same_heads(edits)
        start.edits = {} if keywords["load_weights_only"] else edits
    keywords["load_path"] = str(until_loaded.enter_context(decompressed(source)))
    return start


def _local_load_path(config: RunConfig, run_name: str | None) -> Path | None:
    """With its link followed, since Composer tells a checkpoint's format by the name."""
    if config.load_path is None or parse_uri(config.load_path)[0]:
        return None
    path = Path(partial_format(config.load_path, run_name=run_name or "{run_name}", **dict.fromkeys(RANKS, 0)))
    if not path.exists():
        return None
    # A cache may link a checkpoint's name to a blob whose name says nothing.
    return path.resolve() if path.resolve().suffix or path.is_dir() else path
