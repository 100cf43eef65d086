"""The checkpoint saver for an object store. It writes Composer's layout, and a record beside each checkpoint.

Composer's own saver uploads from child processes, which a preemption's signal kills, and then looks only every 30 s
whether it may upload the link. That is all the time that the launchers leave.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from composer import Logger, State
from composer.utils import (
    ObjectStoreTransientError,
    format_name_with_dist,
    maybe_create_object_store_from_uri,
    parse_uri,
    retry,
)

from composer_ext.errors import ComposerExtError, first_line
from composer_ext.train.config.checkpoint_names import on_first_rank
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.autoresume import of_another_run
from composer_ext.train.saving.base import Save, Saver
from composer_ext.train.saving.folder import record_path
from composer_ext.train.saving.ranks import from_every_rank, from_first_rank
from composer_ext.train.saving.record import Record, read_record
from composer_ext.train.saving.writing import StateDict

_retrying = retry(ObjectStoreTransientError)


# Class names are keys in checkpoints. With Composer's own name, a checkpoint resumes under either saver.
class CheckpointSaver(Saver):
    """A file waits in a temporary folder, under its key in the store, until it is uploaded."""

    def __init__(self, config: RunConfig) -> None:
        """Every rank makes one."""
        assert config.save_folder is not None
        backend, bucket, prefix = parse_uri(config.save_folder)
        self._bucket_url = f"{backend}://{bucket}"
        self._temporary = tempfile.TemporaryDirectory(prefix="checkpoint-")
        self._root = Path(self._temporary.name)
        super().__init__(config, str(self._root / prefix))
        self._linked: Path | None = None
        self._resumed: tuple[Path | None, int] | None = None
        from_every_rank(self._connect)

    def find_latest(self, run_name: str) -> tuple[str, Record | None] | None:
        """The URL of the checkpoint that the link names, and its record."""
        folder = Path(format_name_with_dist(self.folder, run_name))
        link = folder / f"{on_first_rank(self._config.latest_name, run_name)}.symlink"

        def look() -> tuple[str, Record | None] | None:
            if not self._download(link):
                return None
            key = link.read_text(encoding="utf-8")
            self._download(record_path(self._root / key))
            return key, read_record(self._root / key)

        if not (found := from_first_rank(look)):
            return None
        key, record = found
        self._linked = self._root / key
        if record and record.run_name != run_name:
            raise of_another_run(self._url(self._linked), record.run_name, run_name)
        return self._url(self._linked), record

    def fit_start(self, state: State, logger: Logger) -> None:
        """A store that can't be written to stops the run now, not at its first save."""
        self._resumed = self._linked, int(state.timestamp.batch)
        from_first_rank(lambda: self._upload_text(self.folder_of(state) / ".write-test", ""))

    def write(self, save: Save, gathered: StateDict) -> list[Path]:
        # A run that resumes on an epoch's last batch saves that batch again, and the name may not show the epoch.
        if (save.checkpoint, save.batch) == self._resumed:
            return []
        return save.writers.write(gathered, save.checkpoint)

    def send(self, save: Save, files: list[Path]) -> None:
        # After an autoresume, whatever is later than the link was left by a save that did not finish.
        may_replace = self.overwrite or (self._config.autoresume and save.checkpoint != self._linked)
        for file in files:
            if not may_replace and self._exists(file):
                raise ComposerExtError(
                    f"{self._url(save.folder)} holds a checkpoint that this run would overwrite.",
                    f"{self._url(file)} exists.",
                    "Go on from the last checkpoint with `autoresume: true`, choose another `save_folder`, or set "
                    "`save_overwrite: true`.",
                    id="checkpoint-exists",
                )
            self._upload(file)
        self._linked = save.checkpoint

    def conclude(self, save: Save, state: State, logger: Logger) -> None:
        """Every rank's files are in the store. The record has no checksums, since the store keeps its own."""
        self._upload_text(record_path(save.checkpoint), save.record.text())
        self._upload_text(save.latest.with_name(f"{save.latest.name}.symlink"), self._key(save.checkpoint))

    def close(self, state: State, logger: Logger) -> None:
        super().close(state, logger)
        self._temporary.cleanup()

    def _connect(self) -> None:
        with self._explaining_errors(self._root):
            store = maybe_create_object_store_from_uri(self._bucket_url)
        assert store is not None
        self._store = store

    def _exists(self, file: Path) -> bool:
        with self._explaining_errors(file):
            try:
                _retrying(self._store.get_object_size)(self._key(file))
            except FileNotFoundError:
                return False
        return True

    def _download(self, file: Path) -> bool:
        if not self._exists(file):
            return False
        with self._explaining_errors(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            _retrying(self._store.download_object)(self._key(file), file, overwrite=True)
        return True

    def _upload(self, file: Path) -> None:
        with self._explaining_errors(file):
            _retrying(self._store.upload_object)(self._key(file), str(file))
        file.unlink()

    def _upload_text(self, file: Path, text: str) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        self._upload(file)

    def _key(self, file: Path) -> str:
        return "/".join(file.relative_to(self._root).parts)

    def _url(self, file: Path) -> str:
        return f"{self._bucket_url}/{self._key(file)}"

    @contextmanager
    def _explaining_errors(self, file: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's library has errors of its own.
            raise ComposerExtError(
                f"The object store can't be used for {self._url(file)}. Its checkpoints are as they were.",
                first_line(error),
                "Check the bucket's name, that its client library is installed, and that every node has credentials "
                "that may read and write it. Then run again with `autoresume: true`.",
                id="store-failed",
            ) from error
