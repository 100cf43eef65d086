"""The token cache: text is tokenized once, into a file that ranks and later runs share.

A cache file is a line of JSON, padded to 512 bytes, and then the ids. It gets its name only when it is whole.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed
from filelock import FileLock, Timeout
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from composer_ext.console import console, notice
from composer_ext.errors import ComposerExtError
from composer_ext.train.data.documents import Piece, read_pieces
from composer_ext.train.data.tokenizer import Tokenizer

VERSION = 1
_HEADER_BYTES = 512
_BATCH_CHARACTERS = 2**20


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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class TokenFile:
    """An open cache file. It is read piecemeal, not mapped, so that resident memory does not grow with it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        header = json.loads(os.pread(self._descriptor, _HEADER_BYTES, 0))
        if header["version"] > VERSION:
            raise ComposerExtError(
                f"The token cache {path} is from a newer composer-ext.",
                f"Its format is version {header['version']}, and this one reads up to {VERSION}.",
                "Upgrade composer-ext, or delete the file.",
                id="newer-format",
            )
        self._dtype, self._count = np.dtype(header["dtype"]), header["count"]
        self.largest_id, self.identity, self.stamp = header["largest_id"], header["identity"], header["stamp"]
        if os.fstat(self._descriptor).st_size != _HEADER_BYTES + self._count * self._dtype.itemsize:
            raise ValueError(f"{path} is cut short.")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._count)
        size = self._dtype.itemsize
        return np.frombuffer(
            os.pread(self._descriptor, (stop - start) * size, _HEADER_BYTES + start * size), self._dtype
        )


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The documents' ids, end to end, with an end-of-text token after each document."""
    ending = list(tokenizer.closing)
    if tokenizer.eos_token_id is not None and ending[-1:] != [tokenizer.eos_token_id]:
        ending.append(tokenizer.eos_token_id)
    if not ending:
        raise ComposerExtError(
            f"The tokenizer `{tokenizer.name}` can't mark where a document ends.",
            "It has no end-of-text token.",
            "Name one of its tokens in tokenizer.kwargs.eos_token.",
            id="eos-token-missing",
        )
    before, after = np.array(tokenizer.opening, np.uint32), np.array(ending, np.uint32)
    new_document = True
    for batch in _batches(pieces):
        parts = []
        for ids, (_, last) in zip(tokenizer.encode([text for text, _ in batch]), batch, strict=True):
            parts += [before] * new_document + [ids] + [after] * last
            new_document = last
        yield np.concatenate(parts)


def cached_tokens(files: Sequence[Path], tokenizer: Tokenizer) -> TokenFile:
    """The tokens of `files`. Every rank must call this."""
    # A changed file replaces its cache instead of adding another. ctime shows an edit that kept the size and mtime.
    path = cache_folder() / "tokens" / f"{digest([tokenizer.identity, *map(str, files)])}.tokens"
    stats = [file.stat() for file in files]
    stamp = digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    # A whole cache needs no lock, so its folder may be read-only.
    if (cache := _open_if_current(path, stamp)) is not None:
        _meet_other_ranks()  # Those that found no cache wait in `_turn`.
        return cache
    try:
        with _turn(path):
            if (cache := _open_if_current(path, stamp)) is not None:
                return cache
            notice(f"Tokenizing {files[0] if len(files) == 1 else f'{len(files):,} files'} once, into {path}")
            with _progress(sum(stat.st_size for stat in stats)) as advance:
                pieces = (piece for file in files for piece in read_pieces(file, advance))
                _write(path, tokenize(pieces, tokenizer), tokenizer.vocab_size, stamp)
            return TokenFile(path)
    except OSError as error:
        raise ComposerExtError(
            f"The token cache can't be written in {path.parent}.",
            f"{error.strerror}.",
            "Make room there, or set COMPOSER_EXT_CACHE to another folder.",
            id="cache-unwritable",
        ) from None


def _open_if_current(path: Path, stamp: str) -> TokenFile | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged cache is made again.
        if (cache := TokenFile(path)).stamp == stamp:
            return cache
    return None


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
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    columns = ("Tokenizing", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=total_bytes)
        yield lambda size: progress.advance(task, size)


def _write(path: Path, arrays: Iterable[np.ndarray], vocab_size: int, stamp: str) -> None:
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
    partial, content, count, largest_id = path.with_suffix(".partial"), hashlib.sha256(), 0, 0
    try:
        with partial.open("wb") as file:
            file.seek(_HEADER_BYTES)
            for ids in arrays:
                data = ids.astype(dtype).tobytes()
                file.write(data)
                content.update(data)
                count, largest_id = count + len(ids), max(largest_id, int(ids.max(initial=0)))
            header = {"version": VERSION, "dtype": dtype.str, "count": count, "largest_id": largest_id}
            header |= {"identity": content.hexdigest(), "stamp": stamp}
            file.seek(0)
            file.write(json.dumps(header).ljust(_HEADER_BYTES - 1).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece[0]) + 64  # A short row still costs an array.
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
