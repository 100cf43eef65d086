"""The checkpoint saver for a local folder, with a save that either happens whole or does not happen."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from composer import Logger, State, Timestamp
from composer.utils import create_symlink_file, dist, format_name_with_dist

from composer_ext.errors import ComposerExtError
from composer_ext.parallel.outcomes import from_every_rank
from composer_ext.train.config.checkpoint_names import COUNTERS, named_by, on_first_rank
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.autoresume import newest_whole, owner_of
from composer_ext.train.saving.base import Save, Saver, checkpoint_of, explaining_save_errors
from composer_ext.train.saving.folder import discard, mark_whole, publish, publish_pending, staging_folder, sweep
from composer_ext.train.saving.lock import FolderLock
from composer_ext.train.saving.ranks import from_first_rank
from composer_ext.train.saving.record import fingerprint
from composer_ext.train.saving.writing import StateDict


# Class names are keys in checkpoints. With Composer's own name, a checkpoint resumes under either saver.
class CheckpointSaver(Saver):
    def __init__(self, config: RunConfig) -> None:
        assert config.save_folder is not None
        super().__init__(config, config.save_folder)
        self._lock: FolderLock | None = None
        self.is_open = False
        self.resumes_from: Path | None = None

    def open_folder(self, run_name: str) -> None:
        """Lock the folder, finish an interrupted save, and find where `autoresume` goes on."""
        self.is_open = True
        folder = Path(format_name_with_dist(self.folder, run_name))
        name = on_first_rank(format_name_with_dist(self._config.latest_name, run_name), run_name)
        link = None if "{" in name else folder / name  # With the time in its name, no one link is the latest.

        def take() -> dict[Path, dict[str, float]]:
            self._lock = FolderLock(folder, run_name)
            publish_pending(folder, link)
            return self._checkpoints(folder, run_name)

        found = from_first_rank(take)
        if self._config.autoresume:
            self.resumes_from = newest_whole(folder, found, link, run_name)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def before_load(self, state: State, logger: Logger) -> None:
        if not self.is_open:
            self.open_folder(state.run_name)

    def after_load(self, state: State, logger: Logger) -> None:
        """After a restart, go on rotating this run's checkpoints, and never another's."""
        if not self.resumes_from:
            self.all_saved_checkpoints_to_timestamp.clear()
        elif dist.get_global_rank() == 0:
            folder = self.folder_of(state)
            here = self._checkpoints(folder, state.run_name)
            # The first release's list may begin with those of the run that `load_path` named.
            listed = [path for path in map(checkpoint_of, self.all_saved_checkpoints_to_timestamp) if path in here]
            # One more than are kept, since the run may have died before it deleted the oldest.
            newest = listed[-self.num_checkpoints_to_keep - 1 :] if self.num_checkpoints_to_keep > 0 else []
            self.saved_checkpoints = [str(path) for path in newest if not _is_another_runs(path, state)]
            sweep(folder)
            self._rotate(folder)

    def fit_start(self, state: State, logger: Logger) -> None:
        """In place of Composer's search for conflicts, which misses sharded checkpoints and fails on many names."""
        folder = self.folder_of(state)

        def prepare() -> None:
            self._require_lock()
            for path, counters in ({} if self.overwrite else self._checkpoints(folder, state.run_name)).items():
                if _is_later(counters, state.timestamp) or (not counters and _is_another_runs(path, state)):
                    raise ComposerExtError(
                        f"{folder} holds checkpoints that this run would overwrite.",
                        f"{path.name} is from later than batch {int(state.timestamp.batch)}, where this run starts.",
                        "Go on from the last of them with `autoresume: true` or `load_path`, choose another "
                        "`save_folder`, or set `save_overwrite: true`.",
                        id="checkpoint-exists",
                    )
            sweep(folder)

        from_first_rank(prepare)

    def close(self, state: State, logger: Logger) -> None:
        super().close(state, logger)
        self.unlock()

    def prepare(self, save: Save) -> None:
        self._require_lock()

    def write(self, save: Save, gathered: StateDict) -> list[Path]:
        """All the way to the link and the rotation, so that a checkpoint counts as soon as it is whole."""
        staging, name = staging_folder(save.folder, save.batch), save.checkpoint.relative_to(save.folder)
        own_files = save.writers.write(gathered, staging / name)

        def read_back() -> dict[Path, dict[str, Any]]:
            """Each rank reads its own files, while they are still in its node's cache."""
            with explaining_save_errors(save):
                return {file: fingerprint(file) for file in own_files}

        reports = from_every_rank(read_back, save.writers.group) if save.writers.group else [read_back()]
        if dist.get_global_rank() == 0:
            written = {file: found for report in reports for file, found in report.items()}
            _require_shared(list(written), save.folder)
            files = {str(file.relative_to(staging / name)): written[file] for file in sorted(written)}
            self._require_lock()
            mark_whole(staging, name, dataclasses.replace(save.record, files=files).text())
            publish(staging, save.latest)
            newest = str(save.checkpoint)
            self.saved_checkpoints = [*(path for path in self.saved_checkpoints if path != newest), newest]
            self._rotate(save.folder)
        return []

    def conclude(self, save: Save, state: State, logger: Logger) -> None:
        if not logger.has_file_upload_destination():
            return
        for file in sorted(save.checkpoint.iterdir()) if save.checkpoint.is_dir() else [save.checkpoint]:
            logger.upload_file(str(file.relative_to(save.folder)), file, overwrite=self.overwrite)
        self.symlink_count += 1
        link = Path(self.tmp_dir_for_symlink.name, f"latest.{self.symlink_count}.symlink")
        create_symlink_file(str(save.checkpoint.relative_to(save.folder)), link)
        logger.upload_file(f"{save.latest.relative_to(save.folder)}.symlink", link, overwrite=True)

    def abandon(self, save: Save) -> None:
        # If another run has taken the folder, what is half written may be that run's.
        with suppress(ComposerExtError):
            self._require_lock()
            sweep(save.folder)

    def _checkpoints(self, folder: Path, run_name: str) -> dict[Path, dict[str, float]]:
        """Those of either kind whose names this run could have given, with the numbers in each name."""
        templates = (self._config.full_name, self._config.sharded_name)
        return dict(item for name in templates for item in named_by(folder, on_first_rank(name, run_name)))

    def _require_lock(self) -> None:
        assert self._lock is not None
        self._lock.require_held()

    def _rotate(self, folder: Path) -> None:
        while 0 <= self.num_checkpoints_to_keep < len(self.saved_checkpoints):
            discard(folder, Path(self.saved_checkpoints.pop(0)))


def _is_another_runs(checkpoint: Path, state: State) -> bool:
    return owner_of(checkpoint) not in (state.run_name, None)


def _is_later(counters: Mapping[str, float], now: Timestamp) -> bool:
    """Whether the run may yet come to the numbers in a checkpoint's name. It never comes to the same seconds."""
    same_epoch = counters.get("epoch", int(now.epoch)) == int(now.epoch)
    return any(
        value > int(getattr(now, key))
        for key, value in counters.items()
        if key in COUNTERS and (same_epoch or not key.endswith("_in_epoch"))
    )


def _require_shared(files: list[Path], folder: Path) -> None:
    if missing := [file.name for file in files if not file.exists()]:
        raise ComposerExtError(
            "A sharded checkpoint needs a `save_folder` that all nodes share.",
            f"Rank 0 can't see {missing[0]}, which another rank wrote under {folder}.",
            "Save to a shared file system or an object store.",
            id="save-folder-not-shared",
        )
