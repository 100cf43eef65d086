"""Finding a checkpoint, and opening it as tensors that are read one at a time."""

import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import ZipFile

from composer.utils import is_tar
from torch import Tensor

from composer_ext.compat.checkpoint_files import SHARDED_INDEX, Reader, saved_tensors, sharded_tensors
from composer_ext.errors import ComposerExtError, UsageError, first_line
from composer_ext.train.saving.autoresume import require_whole
from composer_ext.train.saving.folder import record_path
from composer_ext.train.saving.reading import decompressed
from composer_ext.train.saving.record import read_record


def find_checkpoint(path: Path) -> Path:
    """The checkpoint at `path` or, for a save folder, its newest. Links are followed."""
    with _explaining_errors(path, "it"):
        return _found(path)


def _found(path: Path) -> Path:
    if path.is_file() and (path.name == SHARDED_INDEX or path.suffix == ".distcp"):
        return path.parent.resolve()
    if path.is_file() or _is_sharded(path):
        return path.resolve()
    if not path.is_dir():
        raise _not_found(path, "There is no such file or folder.")
    entries = [entry for entry in path.iterdir() if not entry.name.startswith((".", "damaged-"))]
    found = {entry.resolve() for entry in entries if _is_checkpoint(entry.resolve())}
    if not found:
        raise _not_found(path, "It is neither a sharded checkpoint nor a folder with checkpoints directly in it.")
    linked = {entry.resolve() for entry in entries if entry.is_symlink()}

    def recency(checkpoint: Path) -> tuple[bool, float, list[int]]:
        """As for `autoresume`: after a run has been rolled back, the highest batch is not the newest."""
        record = read_record(checkpoint)
        numbers = [int(digits) for digits in re.findall("[0-9]+", checkpoint.name)]
        return checkpoint in linked, record.saved_at if record else 0, numbers

    return max(found, key=recency)


def _is_sharded(path: Path) -> bool:
    return (path / SHARDED_INDEX).is_file()


def _is_checkpoint(path: Path) -> bool:
    named_as_one = ".pt" in path.suffixes or is_tar(path.name)
    return _is_sharded(path) or (path.is_file() and (named_as_one or record_path(path).exists()))


def _not_found(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"There is no checkpoint at {path}.",
        cause,
        "Give a checkpoint, or the `save_folder` of a run that has saved one.",
        id="checkpoint-missing",
    )


@contextmanager
def open_checkpoint(checkpoint: Path) -> Iterator[dict[str, Reader]]:
    """A reader for each of its tensors, by dotted key, such as `state.model.model.lm_head.weight`."""
    # Each tensor has a checksum of its own. The index of a sharded checkpoint has one only in the record.
    if (record := read_record(checkpoint)) and SHARDED_INDEX in record.files:
        require_whole(checkpoint, replace(record, files={SHARDED_INDEX: record.files[SHARDED_INDEX]}))
    with ExitStack() as stack:
        with _explaining_errors(checkpoint, "it"):
            if checkpoint.is_dir():
                readers = sharded_tensors(checkpoint)
            else:
                plain = stack.enter_context(_untarred(checkpoint) if is_tar(checkpoint) else decompressed(checkpoint))
                readers = saved_tensors(stack.enter_context(ZipFile(plain)))

        def read(key: str) -> Tensor:
            with _explaining_errors(checkpoint, f"`{key}`"):
                return readers[key]()

        yield {key: partial(read, key) for key in readers}


@contextmanager
def _untarred(checkpoint: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "checkpoint.pt")
        with tarfile.open(checkpoint) as archive, plain.open("wb") as target:
            shutil.copyfileobj(next(filter(None, map(archive.extractfile, archive))), target)
        yield plain


@contextmanager
def _explaining_errors(checkpoint: Path, part: str) -> Iterator[None]:
    try:
        yield
    except ComposerExtError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise ComposerExtError(
            f"{checkpoint} can't be read as a Composer checkpoint.",
            f"Reading {part} gave {first_line(error)}",
            "If it is damaged or cut short, copy it again or export another.",
            id="checkpoint-unreadable",
        ) from error
