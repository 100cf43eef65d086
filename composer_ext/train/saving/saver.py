"""Composer's checkpoint saver for a local folder, with a save that either happens whole or does not happen."""

import shutil
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from composer import Event, Logger, State, Trainer, callbacks
from composer.utils import (
    create_symlink_file,
    dist,
    ensure_folder_has_no_conflicting_files,
    format_name_with_dist,
    partial_format,
)
from composer.utils.checkpoint import get_save_filename, save_checkpoint
from torch.distributed.checkpoint import CheckpointException

from composer_ext.callbacks.divergence import require_finite_weights
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.train.saving.folder import discard, mark_whole, publish, publish_pending, staging_folder, sweep

_SAVING_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)


# Class names are keys in checkpoints. With Composer's own name, a checkpoint resumes under either saver.
class CheckpointSaver(callbacks.CheckpointSaver):
    def __init__(
        self, folder: str, filename: str, latest_filename: str | None, *, autoresume: bool, **keywords: Any
    ) -> None:
        # For a local folder, loggers that store files get the local names.
        super().__init__(folder, filename, filename, latest_filename, latest_filename, **keywords)
        self._autoresume = autoresume
        self.resumes_from: Path | None = None

    def before_load(self, state: State, logger: Logger) -> None:
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch's sharded writer, about itself.
        latest = self._latest(state)
        if dist.get_global_rank() == 0:
            publish_pending(self._folder(state), latest)
        # Composer follows rank 0's link.
        self.resumes_from = dist.all_gather_object(latest if self._autoresume and latest and latest.exists() else None)[
            0
        ]

    def after_load(self, state: State, logger: Logger) -> None:
        """After a restart, go on rotating this run's checkpoints, and never another's."""
        if not self.resumes_from:
            self.all_saved_checkpoints_to_timestamp.clear()
        elif dist.get_global_rank() == 0:
            folder = self._folder(state)
            here = (folder / self.filename.filename).parent
            own = [name for name in self.all_saved_checkpoints_to_timestamp if _checkpoint_of(name).parent == here]
            # One more than are kept, since the run may have died before it deleted the oldest.
            self.saved_checkpoints = own[-self.num_checkpoints_to_keep - 1 :]
            sweep(folder)
            self._rotate(folder)

    def fit_start(self, state: State, logger: Logger) -> None:
        folder = self._folder(state)
        # Composer's search for conflicts does not know this placeholder.
        named = partial(partial_format, run_name=state.run_name)
        self.filename.filename = named(self.filename.filename)
        try:
            if not self.overwrite:  # It also looks only for full checkpoints.
                prefix = named((state.fsdp_config or FSDPSettings()).sharded_ckpt_prefix_dir)
                ensure_folder_has_no_conflicting_files(folder, prefix, state.timestamp)
            super().fit_start(state, logger)
        except FileExistsError as error:
            raise ComposerExtError(
                f"{folder} holds checkpoints that this run would overwrite.",
                f"They are from later than batch {int(state.timestamp.batch)}, where this run starts.",
                "Go on from the last of them with `autoresume: true` or `load_path`, choose another `save_folder`, "
                "or set `save_overwrite: true`.",
                id="checkpoint-exists",
            ) from error
        if dist.get_global_rank() == 0:
            sweep(folder)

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
            written = [Path(file) for file in dist.all_gather_object(staged) if file]
            if dist.get_global_rank() == 0:
                _require_shared(written, folder)
                mark_whole(staging, checkpoint.relative_to(folder))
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
