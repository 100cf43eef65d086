"""What the savers for a local folder and for an object store share: when to save, and saves that are under way."""

import shutil
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from composer import Event, Logger, State, Trainer, callbacks
from composer.utils import dist, format_name_with_dist
from composer.utils.checkpoint import get_save_filename
from torch.distributed.checkpoint import CheckpointException

from composer_ext.callbacks.divergence import require_finite_weights
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError, first_line, warn
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.edits import recorded_settings
from composer_ext.train.saving.poll import ANSWERED, ASKING, Poll
from composer_ext.train.saving.ranks import first_failure, from_every_rank, from_first_rank
from composer_ext.train.saving.record import Record
from composer_ext.train.saving.writing import Snapshots, StateDict, Writers, gather_state, is_offloaded

_SAVING_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)
_SECONDS_OF_A_TURN = 0.2


@dataclass(frozen=True)
class Save:
    """All that the writing needs of the run, which may have moved on by then."""

    folder: Path
    checkpoint: Path
    latest: Path
    batch: int
    record: Record
    writers: Writers


class Saver(callbacks.CheckpointSaver):
    """A save has four steps, which a subclass fills in. One save ends before the next begins.

    1. `prepare`, on rank 0.
    2. `write`, on the writers: in another thread with `save_in_background`.
    3. `send`, on the writers: always in another thread.
    4. `conclude`, or `abandon` if a step has failed on any rank, on rank 0.
    """

    def __init__(self, config: RunConfig, folder: str) -> None:
        # For a local folder, loggers that store files get the local names.
        super().__init__(
            folder,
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
        self._thread = ThreadPoolExecutor(1, "save")
        self._background_writers: Writers | None = None
        self._under_way: tuple[Save, Future[None] | None] | None = None
        self._any_busy, self._snapshots = Poll(), Snapshots()

    def prepare(self, save: Save) -> None:
        pass

    def write(self, save: Save, gathered: StateDict) -> list[Path]:
        """Returns the files that are left for `send`."""
        raise NotImplementedError

    def send(self, save: Save, files: list[Path]) -> None:
        pass

    def conclude(self, save: Save, state: State, logger: Logger) -> None:
        pass

    def abandon(self, save: Save) -> None:
        pass

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        """Composer's own handlers of the saving events never run, so no save can go past `save`."""
        if event in _SAVING_EVENTS:
            assert callable(self.save_interval)
            if self.save_interval(state, event) and self.last_checkpoint_batch != state.timestamp.batch:
                self.save(state, logger, in_background=self._background_writers is not None)
        elif event in ASKING and self._under_way:
            work = self._under_way[1]
            self._any_busy.ask(state, int(work is not None and not work.done()))
        elif event == Event.FIT_END or (event in ANSWERED and self._under_way and not self._any_busy.largest):
            self.finish(state, logger)
        elif event == Event.BEFORE_LOAD:
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch's sharded writer, about itself.
        elif event == Event.FIT_START and self._config.save_in_background and not self._background_writers:
            self._background_writers = _connected(Writers.of(state), self._config.dist_timeout)
        if event not in _SAVING_EVENTS:
            super().run_event(event, state, logger)

    def save(self, state: State, logger: Logger, *, in_background: bool = False) -> None:
        self.finish(state, logger)
        require_finite_weights(state)
        self.last_checkpoint_batch = state.timestamp.batch
        save = self._describe(state, (in_background and self._background_writers) or Writers.of(state))
        from_first_rank(lambda: self.prepare(save))
        gathered = gather_state(state, self.weights_only, self.ignore_keys)
        work: Future[None] | None = None
        if in_background and save.writers.include_this_rank:
            snapshot = self._snapshots.take(gathered, is_offloaded(state))
            work = self._thread.submit(self._write_and_send, save, snapshot)
        elif not in_background:
            files: list[Path] = []
            with self._abandoning(save):
                from_every_rank(lambda: files.extend(self._write(save, gathered)))
            if not any(dist.all_gather_object(bool(files))):
                from_first_rank(lambda: self.conclude(save, state, logger))
                return
            work = self._thread.submit(self.send, save, files)
        self._under_way = save, work

    def finish(self, state: State, logger: Logger) -> None:
        """Wait for the save that is under way. Every rank calls this, and raises if the save has failed on any."""
        if not self._under_way:
            return
        (save, work), self._under_way = self._under_way, None
        # In short turns: an upload may take longer than `dist_timeout` lets the other ranks wait in one collective.
        while any(dist.all_gather_object(work is not None and not wait([work], _SECONDS_OF_A_TURN).done)):
            pass
        with self._abandoning(save):
            from_every_rank(work.result if work else lambda: None)
        from_first_rank(lambda: self.conclude(save, state, logger))

    def close(self, state: State, logger: Logger) -> None:
        """A run that has failed may still be writing its last good checkpoint. Its peers may be gone: no collective."""
        self._thread.shutdown()
        if self._under_way and (work := self._under_way[1]):
            self._under_way = None
            if error := work.exception():
                warn(f"The last save failed as well: {error}", id="save-failed")
        super().close(state, logger)

    def _describe(self, state: State, writers: Writers) -> Save:
        folder = self.folder_of(state)
        own_file = get_save_filename(state, str(folder / self.filename.filename))
        self.all_saved_checkpoints_to_timestamp[own_file] = state.timestamp
        assert self.latest_filename is not None
        latest = Path(self.latest_filename.format(state))
        record = Record(state.run_name, time.time(), recorded_settings(self._config), {})
        return Save(folder, checkpoint_of(own_file), latest, int(state.timestamp.batch), record, writers)

    def folder_of(self, state: State) -> Path:
        return Path(format_name_with_dist(self.folder, state.run_name))

    def _write(self, save: Save, gathered: StateDict) -> list[Path]:
        with explaining_save_errors(save):
            return self.write(save, gathered) if save.writers.include_this_rank else []

    def _write_and_send(self, save: Save, gathered: StateDict) -> None:
        files = self._write(save, gathered)
        gathered.clear()  # The executor holds its arguments until the upload is over.
        self.send(save, files)

    @contextmanager
    def _abandoning(self, save: Save) -> Iterator[None]:
        try:
            yield
        except ComposerExtError:
            if dist.get_global_rank() == 0:
                self.abandon(save)
            raise


def save_now(trainer: Trainer) -> None:
    """Return once a checkpoint of this batch is whole, and uploaded if it goes to an object store."""
    state, logger = trainer.state, trainer.logger
    saver = next(callback for callback in state.callbacks if isinstance(callback, callbacks.CheckpointSaver))
    if saver.last_checkpoint_batch is None or saver.last_checkpoint_batch != state.timestamp.batch:
        if isinstance(saver, Saver):
            saver.save(state, logger)
        else:
            trainer.save_checkpoint_to_save_folder()
    saver.run_event(Event.FIT_END, state, logger)  # There both kinds of saver wait.


def checkpoint_of(file: str) -> Path:
    """Composer knows a sharded checkpoint by one file in its folder."""
    return Path(file).parent if file.endswith(".distcp") else Path(file)


def _connected(writers: Writers, timeout: float) -> Writers:
    try:
        return writers.for_another_thread(timeout)
    except RuntimeError as error:
        raise ComposerExtError(
            "`save_in_background` needs a gloo connection between the ranks, and none could be made.",
            first_line(error),
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, or set save_in_background=false.",
            id="gloo-unreachable",
        ) from error


@contextmanager
def explaining_save_errors(save: Save) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, CheckpointException) as raised:
        rank, error = first_failure(raised)
        # torch's writer fails again as it closes the file, and that hides the system's own message.
        while error.__context__ and not isinstance(error, OSError):
            error = error.__context__
        disk = next(folder for folder in (save.folder, *save.folder.absolute().parents) if folder.exists())
        raise ComposerExtError(
            f"The checkpoint {save.checkpoint} could not be saved. Earlier checkpoints are as they were.",
            f"On rank {rank}: {error}\nThe disk has {format_size(shutil.disk_usage(disk).free)} free.",
            "If the disk or a quota is full, make room for one checkpoint more than are kept. "
            "Then run again with `autoresume: true`.",
            id="save-failed",
        ) from raised
