"""Data is tokenized once, into a file that ranks and later runs share.

A cache file starts with a line of JSON, padded to 512 bytes. It gets its name only when it is whole.
"""

import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, TypeVar

import torch.distributed
from filelock import FileLock, Timeout
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from composer_ext.console import console, notice
from composer_ext.errors import ComposerExtError
from composer_ext.train.data.corpus import Corpus
from composer_ext.train.data.rows import Advance

_HEADER_BYTES = 512


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "composer-ext")
    folder = Path(os.environ.get("COMPOSER_EXT_CACHE") or default)
    try:
        return folder.expanduser()
    except RuntimeError:
        raise ComposerExtError(
            f"The token cache can't be in {folder}.",
            f"There is no home folder for {folder.parts[0]}.",
            "Set COMPOSER_EXT_CACHE to another folder.",
            id="cache-unwritable",
        ) from None


class CacheFile:
    """An open cache file. It is read piecemeal, not mapped, so that resident memory does not grow with it."""

    def __init__(self, path: Path, newest_version: int) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.header = header = json.loads(os.pread(self._descriptor, _HEADER_BYTES, 0))
        if header["version"] > newest_version:
            raise ComposerExtError(
                f"The token cache {path} is from a newer composer-ext.",
                f"Its format is version {header['version']}, and this one reads up to {newest_version}.",
                "Upgrade composer-ext, or delete the file.",
                id="newer-format",
            )
        self.largest_id, self.identity, self.stamp = header["largest_id"], header["identity"], header["stamp"]
        self.size = os.fstat(self._descriptor).st_size - _HEADER_BYTES

    def read(self, start: int, size: int) -> bytes:
        """`start`, like `self.size`, does not count the header."""
        return os.pread(self._descriptor, size, _HEADER_BYTES + start)


File = TypeVar("File", bound=CacheFile)


def cached(
    path: Path, corpus: Corpus, open_file: Callable[[Path], File], write: Callable[[Path, Advance], None]
) -> File:
    """The cache of `corpus`, which `write` makes if it is missing or stale. Every rank must call this."""

    def current() -> File | None:
        with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged cache is made again.
            if (cache := open_file(path)).stamp == corpus.stamp:
                return cache
        return None

    # A whole cache needs no lock, so its folder may be read-only.
    if (cache := current()) is not None:
        _meet_other_ranks()  # Those that found no cache wait in `_turn`.
        return cache
    try:
        with _turn(path):
            if (cache := current()) is not None:
                return cache
            notice(f"Tokenizing {corpus.name} once, into {path}")
            with _progress(corpus.size) as advance:
                write(path, advance)
            return open_file(path)
    except OSError as error:
        raise ComposerExtError(
            f"The token cache can't be written in {path.parent}.",
            f"{error.strerror}.",
            "Make room there, or set COMPOSER_EXT_CACHE to another folder.",
            id="cache-unwritable",
        ) from None


@contextmanager
def writing(path: Path) -> Iterator[tuple[BinaryIO, dict[str, Any]]]:
    """A file to write the contents to, and a header to fill in."""
    partial = path.with_suffix(".partial")
    header: dict[str, Any] = {}
    try:
        with partial.open("wb") as file:
            file.seek(_HEADER_BYTES)
            yield file, header
            file.seek(0)
            file.write(json.dumps(header).ljust(_HEADER_BYTES - 1).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _meet_other_ranks() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """One process at a time, and rank 0 first because its output is the one shown.

    The others wait on the lock, not in a collective, which would time out. The system frees a killed process's lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        if os.environ.get("RANK", "0") == "0":
            try:
                lock.acquire(blocking=False)
            except Timeout:
                notice(f"Waiting for another process to finish {path}")
        _meet_other_ranks()
        with lock:
            yield
    finally:
        lock.release(force=True)


@contextmanager
def _progress(total_bytes: int | None) -> Iterator[Advance]:
    columns = ("Tokenizing", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    # It has no thread of its own to draw it, since workers are forked meanwhile.
    with Progress(
        *columns, console=console(stderr=True), redirect_stdout=False, auto_refresh=False, disable=not total_bytes
    ) as progress:
        task, drawn = progress.add_task("", total=total_bytes), monotonic()

        def advance(size: int) -> None:
            nonlocal drawn
            progress.advance(task, size)
            if monotonic() > drawn + 0.1:
                drawn = monotonic()
                progress.refresh()

        yield advance
