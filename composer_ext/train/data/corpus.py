"""What a loader reads, before it is tokenized: files, a data set of the `datasets` library, or MDS shards."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.data.files import Tiers, listed, report, select_files
from composer_ext.train.data.rows import Table, kind_of
from composer_ext.train.data.splits import TRAIN, kind_of_split


@dataclass(frozen=True)
class Corpus:
    name: str
    """For messages."""
    parts: Sequence[Path | Table]
    origins: Sequence[str]
    """Where the parts are, spelt alike however they were reached. These name the cache."""
    stamp: str
    """Changes when the parts do."""
    size: int | None = None
    """In bytes, for the progress bar."""
    split: str | None = None
    """The split to take from it, where it has none of its own."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def local_corpus(local: Path, split: str | None, tiers: Tiers, train: bool) -> Corpus:
    """A file, a folder or a glob. This says what is read and what is left."""
    selection = select_files(local, split, tiers)
    report(local, split, selection, train)
    name = f"{local} (split {split})" if split else str(local)
    empty = [file for file in selection.read if not file.stat().st_size]
    if empty and len(empty) < len(selection.read):
        warn(f"Empty in {local}, as after a failed download: {listed(empty, selection.root)}.", id="files-empty")
    return file_corpus(name, selection.read, split if selection.whole else None)


def file_corpus(name: str, files: Iterable[Path], split: str | None = None) -> Corpus:
    """A file that has several names is read once."""
    unique: dict[Path, Path] = {}
    for file in files:
        unique.setdefault(file.resolve(), file.absolute())
    # The name as given says what kind a file is: in Hugging Face's cache, it is a link to a file with no suffix.
    origins = [
        str(target) if kind_of(file) == (kind_of(target) or ".txt") else f"{target} as {kind_of(file)}"
        for target, file in unique.items()
    ]
    size = sum(file.stat().st_size for file in unique)
    return Corpus(name, list(unique.values()), origins, stamp_of(unique), size, split)


def stamp_of(files: Iterable[Path]) -> str:
    # ctime shows an edit that kept the size and mtime.
    return digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)])


def is_training_split(split: str, name: str) -> bool:
    """Which of the two parts `split` means, of data that has no splits of its own."""
    if not (kind := kind_of_split(re.split(r"[-._]", split)[0])):
        raise ComposerExtError(
            f"There is no split `{split}` in {name}.", "Nothing has that name.", "Use train or val.", id="split-missing"
        )
    return kind == TRAIN
