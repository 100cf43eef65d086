"""Composer's checkpoint saver for a local folder, with a save that either happens whole or does not happen."""

import shutil
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from composer import Event, Logger, State, Timestamp, Trainer, callbacks
from composer.utils import create_symlink_file, dist, format_name_with_dist
from composer.utils.checkpoint import get_save_filename, save_checkpoint
from torch.distributed.checkpoint import CheckpointException

from composer_ext.callbacks.divergence import require_finite_weights
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError
from composer_ext.train.config.checkpoint_names import COUNTERS, named_by, on_first_rank
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.autoresume import newest_whole
from composer_ext.train.saving.edits import recorded_settings
from composer_ext.train.saving.folder import discard, mark_whole, publish, publish_pending, staging_folder, sweep
from composer_ext.train.saving.lock import FolderLock
from composer_ext.train.saving.ranks import from_first_rank
from composer_ext.train.saving.record import Record, fingerprint, read_record

_SAVING_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)


# Class names are keys in checkpoints. With Composer's own name, a checkpoint resumes under either saver.
class CheckpointSaver(callbacks.CheckpointSaver):
    def __init__(self, config: RunConfig) -> None:
        assert config.save_folder is not None
        # For a local folder, loggers that store files get the local names.
        super().__init__(
            config.save_folder,
            filename=config.full_name,
            remote_file_name=config.full_name,
            latest_filename=config.latest_name,
            latest_remote_file_name=config.latest_name,
            save_interval=config.save_interval,
            overwrite=config.save_overwrite,
            num_checkpoints_to_keep=config.save_num_checkpoints_to_keep,
            weights_only=config.save_weights_only,
            ignore_keys=config.save_ignore_keys,
        )
        self._config = config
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
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch's sharded writer, about itself.
        if not self.is_open:
            self.open_folder(state.run_name)

    def after_load(self, state: State, logger: Logger) -> None:
        """After a restart, go on rotating this run's checkpoints, and never another's."""
        if not self.resumes_from:
            self.all_saved_checkpoints_to_timestamp.clear()
        elif dist.get_global_rank() == 0:
            folder = self._folder(state)
            here = {path for path in self._checkpoints(folder, state.run_name) if not _is_foreign(path, state)}
            own = [name for name in self.all_saved_checkpoints_to_timestamp if _checkpoint_of(name) in here]
            # One more than are kept, since the run may have died before it deleted the oldest.
            self.saved_checkpoints = own[-self.num_checkpoints_to_keep - 1 :]
            sweep(folder)
            self._rotate(folder)

    def fit_start(self, state: State, logger: Logger) -> None:
        """In place of Composer's search for conflicts, which misses sharded checkpoints and fails on many names."""
        folder = self._folder(state)

        def prepare() -> None:
            self._require_lock()
            for path, counters in ({} if self.overwrite else self._checkpoints(folder, state.run_name)).items():
                if _is_later(counters, state.timestamp) or (not counters and _is_foreign(path, state)):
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
        self.unlock()
        super().close(state, logger)

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        """Composer's own handlers of the saving events never run, so no save can go past `save`."""
        if event not in _SAVING_EVENTS:
            super().run_event(event, state, logger)
            return
        assert callable(self.save_interval)
        if self.save_interval(state, event) and self.last_checkpoint_batch != state.timestamp.batch:
            self.save(state, logger)

    def save(self, state: State, logger: Logger) -> None:
        require_finite_weights(state)
        from_first_rank(self._require_lock)
        self.last_checkpoint_batch = state.timestamp.batch
        folder = self._folder(state)
        staging = staging_folder(folder, int(state.timestamp.batch))
        own_file = get_save_filename(state, str(folder / self.filename.filename))
        self.all_saved_checkpoints_to_timestamp[own_file] = state.timestamp
        checkpoint = _checkpoint_of(own_file)
        try:
            staged = save_checkpoint(
                state,
                str(staging / self.filename.filename),
                weights_only=self.weights_only,
                ignore_keys=self.ignore_keys,
            )
            # Each rank reads back its own file, while that is still in its node's cache.
            reports = dist.all_gather_object({Path(staged): fingerprint(Path(staged))} if staged else {})
            if dist.get_global_rank() == 0:
                written = {file: found for report in reports for file, found in report.items()}
                _require_shared(list(written), folder)
                root = staging / checkpoint.relative_to(folder)
                files = {
                    str(file.relative_to(root)): written.get(file) or fingerprint(file)
                    for file in (sorted(root.iterdir()) if root.is_dir() else [root])
                }
                record = Record(state.run_name, time.time(), recorded_settings(self._config), files)
                self._require_lock()
                mark_whole(staging, checkpoint.relative_to(folder), record.text())
                publish(staging, self._latest(state))
        except (OSError, RuntimeError, CheckpointException) as error:
            failure = _save_failure(error, checkpoint, folder)
            if dist.get_global_rank() == 0:
                sweep(folder)
            raise failure from error
        if dist.get_global_rank() == 0:
            self.saved_checkpoints = [*(name for name in self.saved_checkpoints if name != own_file), own_file]
            self._rotate(folder)
            if logger.has_file_upload_destination():
                self._give_to_loggers(checkpoint, state, logger)
        dist.barrier()

    def _folder(self, state: State) -> Path:
        return Path(format_name_with_dist(self.folder, state.run_name))

    def _checkpoints(self, folder: Path, run_name: str) -> dict[Path, dict[str, float]]:
        """Those of either kind whose names this run could have given, with the numbers in each name."""
        templates = (self._config.full_name, self._config.sharded_name)
        return dict(item for name in templates for item in named_by(folder, on_first_rank(name, run_name)))

    def _require_lock(self) -> None:
        assert self._lock is not None
        self._lock.require_held()

    def _latest(self, state: State) -> Path | None:
        return Path(self.latest_filename.format(state)) if self.latest_filename else None

    def _rotate(self, folder: Path) -> None:
        while 0 <= self.num_checkpoints_to_keep < len(self.saved_checkpoints):
            discard(folder, _checkpoint_of(self.saved_checkpoints.pop(0)))

    def _give_to_loggers(self, checkpoint: Path, state: State, logger: Logger) -> None:
        folder = self._folder(state)
        for file in sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]:
            logger.upload_file(str(file.relative_to(folder)), file, overwrite=self.overwrite)
        if self.latest_remote_file_name:
            self.symlink_count += 1
            link = Path(self.tmp_dir_for_symlink.name, f"latest.{self.symlink_count}.symlink")
            create_symlink_file(str(checkpoint.relative_to(folder)), link)
            logger.upload_file(f"{self.latest_remote_file_name.format(state)}.symlink", link, overwrite=True)


def save_now(trainer: Trainer) -> None:
    """`Trainer.save_checkpoint_to_save_folder` would write past our saver, through a private method of its base."""
    for callback in trainer.state.callbacks:
        if isinstance(callback, CheckpointSaver):
            callback.save(trainer.state, trainer.logger)
            return
    trainer.save_checkpoint_to_save_folder()


def _checkpoint_of(file: str) -> Path:
    """Composer knows a sharded checkpoint by one file in its folder."""
    return Path(file).parent if file.endswith(".distcp") else Path(file)


def _is_foreign(checkpoint: Path, state: State) -> bool:
    record = read_record(checkpoint)
    return record is not None and record.run_name != state.run_name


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


def _save_failure(error: BaseException, checkpoint: Path, folder: Path) -> ComposerExtError:
    rank = dist.get_global_rank()
    if isinstance(error, CheckpointException):
        rank, (error, _) = min(error.failures.items())
    # torch's writer fails again as it closes the file, and that hides the system's own message.
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return ComposerExtError(
        f"The checkpoint {checkpoint} could not be saved. Earlier checkpoints are as they were.",
        f"On rank {rank}: {error}\nThe disk has {format_size(shutil.disk_usage(folder).free)} free.",
        "If the disk or a quota is full, make room for one checkpoint more than are kept. "
        "Then run again with `autoresume: true`.",
        id="save-failed",
    )
