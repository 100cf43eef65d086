"""Where a run starts from, settled before the model is built: a refusal then costs seconds."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from composer import Callback
from composer.utils import parse_uri, partial_format
from torch.optim import Optimizer

from composer_ext.train.config.checkpoint_names import MLFLOW_IDS, RANKS, placeholders
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving import saver, store
from composer_ext.train.saving.autoresume import require_whole
from composer_ext.train.saving.base import Saver
from composer_ext.train.saving.edits import EditedSettings, edits_between, recorded_settings, require_same_heads
from composer_ext.train.saving.ranks import from_first_rank
from composer_ext.train.saving.reading import decompressed
from composer_ext.train.saving.record import read_record
from composer_ext.train.saving.resume import Loading


@dataclass
class Start:
    """`keywords` are the Trainer's. `edits` are the differences from the checkpoint's record, if it has one."""

    keywords: dict[str, Any]
    strict: bool
    saver: Saver | None = None
    edits: dict[str, str] | None = None

    def callbacks(self, optimizer: Optimizer) -> list[Callback]:
        local_saver = self.saver if isinstance(self.saver, saver.CheckpointSaver) else None
        loading = Loading(self.keywords.get("load_path"), local_saver, self.strict)
        return [*([self.saver] if self.saver else []), loading, EditedSettings(optimizer, self.edits)]


def find_start(config: RunConfig, on_failure: ExitStack, until_loaded: ExitStack) -> Start:
    """Lock the save folder, and choose and check the checkpoint to load."""
    keys = {key for key in RunConfig.model_fields if key.startswith(("save_", "load_"))} - {"save_in_background"}
    keywords = config.model_dump(include={*keys, "autoresume"}, exclude_none=True)
    keywords["save_latest_filename"] = config.latest_name
    start = Start(keywords, config.load_strict_model_weights and not config.load_ignore_keys)
    # Composer makes up a missing name, and MLflow its ids, only later. The saver then opens the folder by itself.
    run_name = config.run_name or os.environ.get("COMPOSER_RUN_NAME") or os.environ.get("RUN_NAME")
    source: Path | str | None = None
    record = None
    if config.saves_locally:
        start.saver = local = saver.CheckpointSaver(config)
        on_failure.callback(local.unlock)
        if run_name and not set(MLFLOW_IDS) & {*placeholders(local.folder)}:
            local.open_folder(run_name)
            keywords["autoresume"] = False
        if source := local.resumes_from:
            record = from_first_rank(partial(read_record, source))
    elif config.saves_to_store:
        start.saver = remote = store.CheckpointSaver(config)
        if config.autoresume and run_name:
            source, record = remote.find_latest(run_name) or (None, None)
            keywords["autoresume"] = False
    # Where Composer looks for the run's own checkpoint, it may never come to `load_path`.
    if keywords["autoresume"]:
        return start
    if resumed := source is not None:
        keywords |= {"load_weights_only": False, "load_ignore_keys": None}
    elif source := from_first_rank(lambda: _local_load_path(config, run_name)):
        if record := from_first_rank(partial(read_record, source)):
            require_whole(source, record)
    else:
        return start
    if record:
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
