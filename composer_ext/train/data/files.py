"""Which files of a folder a loader reads. It names them and those it leaves, and stops where that is unclear."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from composer_ext.console import notice
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.data import BUILTIN
from composer_ext.train.config.data_values import glob_matches
from composer_ext.train.data import splits
from composer_ext.train.data.rows import kind_of

MDS_INDEX = "index.json"
_NAMES_SHOWN = 20
_DATASETS_OWN_FILE = re.compile(r"(state|dataset_infos?|dataset_dict)\.json|cache-[0-9a-f]{16}.*\.arrow")
_RENAME = (
    "Put each split's files in a subfolder of its own, such as train/ and val/, or give `split` the whole name of one "
    "file or subfolder. `eval_loader=null` turns evaluation off."
)


Readable = Callable[[Path], bool]
Tiers = Sequence[Readable]


def _is_plain_text(file: Path) -> bool:
    return file.suffix.lower() in (".txt", ".jsonl")


def _is_data(file: Path) -> bool:
    # Beside its data, the `datasets` library saves descriptions of it and the results of each `map`.
    return bool(kind_of(file)) and not _DATASETS_OWN_FILE.fullmatch(file.name)


def _is_surely_data(file: Path) -> bool:
    return _is_data(file) and file.suffix.lower() != ".json"


# A folder is read by the first of these tests with which it has the split. The first release read only plain text, so
# its runs keep their files. A .json file beside others is more often a description than data.
TEXT_FILES: Tiers = (_is_plain_text, _is_surely_data, _is_data)
EXAMPLE_FILES: Tiers = (
    lambda file: _is_surely_data(file) and kind_of(file) != ".txt",
    lambda file: _is_data(file) and kind_of(file) != ".txt",
)


class Selection(NamedTuple):
    root: Path
    """The file, the folder, or the part of the glob before its first wildcard."""
    read: list[Path]
    left: list[Path]
    """Every other file that is not hidden. A subfolder may stand for all that is in it."""
    whole: bool
    """The files are not one split's, so the loader divides their text if it was asked for a split."""


def select_files(local: Path, split: str | None, tiers: Tiers) -> Selection:
    if not local.exists():
        if not (found := glob_matches(str(local))):
            raise ComposerExtError(
                f"There is no data at {local}.",
                "A URL belongs in `remote`." if ":/" in str(local) else f"No file is at {local.absolute()}.",
                f"Set the dataset's `local` to a file, a folder, a glob or `{BUILTIN}`. A Hub name goes in `hf_name`.",
                id="data-missing",
            )
        root = Path(*takewhile(lambda part: not glob.has_magic(part), local.parts))
        return _among(root, split, list(map(Path, found)), tiers[-1])
    for readable in tiers[:-1]:
        try:
            return _select(local, split, readable)
        except ComposerExtError as error:
            if error.id not in ("data-missing", "split-missing"):
                raise
    return _select(local, split, tiers[-1])


def _select(local: Path, split: str | None, readable: Readable) -> Selection:
    if not local.is_dir():
        return Selection(local, _data_files([local], local, readable), [], whole=True)
    if split and (own := _entries_named_for(local, split, readable)):
        found = [file for entry in own for file in (_walk(entry) if entry.is_dir() else [entry])]
        read = _data_files(found, own[0], readable)
        return Selection(local, read, sorted({*found, *entries_beside(local, own)} - {*read}), whole=False)
    return _among(local, split, _walk(local), readable)


def _among(root: Path, split: str | None, found: Sequence[Path], readable: Readable) -> Selection:
    names = [file.relative_to(root) for file in found if readable(file) and file.is_file()]
    if split and (shards := [file.parent for file in found if file.name == MDS_INDEX and file.parent != root]):
        raise _missing(root, split, shards)
    chosen = _files_of_split(root, split, names) if split else []
    read = [root / file for file in chosen] or _data_files(found, root, readable)
    return Selection(root, read, sorted({*found} - {*read}), whole=not chosen)


def report(local: Path, split: str | None, selection: Selection, train: bool) -> None:
    """What may be a mistake gets a warning, and the rest a notice."""
    if local.is_file():
        return
    root, left = selection.root, [file for file in selection.left if not _DATASETS_OWN_FILE.fullmatch(file.name)]
    announce(root, split, listed(selection.read, root), left, train)
    if not (train and selection.whole):
        return
    if held_out := [file for file in selection.read if splits.is_held_out(file.relative_to(root))]:
        warn(
            f"Files of {local} that are named like held-out data are trained on: {listed(held_out, root)}. "
            "To hold them out, move them to a subfolder val/ and the others to train/, and set the dataset's `split`.",
            id="held-out-trained",
        )


def announce(local: Path, split: str | None, read: str, left: Sequence[Path], train: bool) -> None:
    """Say what a loader reads in `local`, and name all that it leaves."""
    kind = splits.kind_of_split(split or "")

    def is_elsewhere(path: Path) -> bool:
        """Whether it is plainly another split's. With a split of the user's own naming, all beside it are."""
        if not split or path.is_relative_to(local / split):
            return False
        named = splits.kinds(path.relative_to(local))
        return kind is None or (len(named) == 1 and kind not in named)

    elsewhere = [path for path in left if is_elsewhere(path)]
    others = f" It does not read {listed(elsewhere, local)}." if elsewhere else ""
    notice(f"{'Training' if train else 'Evaluation'} reads, in {local}: {read}.{others}")
    if stray := sorted({*left} - {*elsewhere}):
        warn(
            f"Not read in {local}: {listed(stray, local)}. A loader reads the data files that are named for its "
            "split or lie in that split's subfolder, or the shards that its MDS index lists. Of several kinds of file, "
            "it prefers plain .txt and .jsonl; a glob in `local` reads all that it matches.",
            id="files-unused",
        )


def listed(paths: Sequence[Path], folder: Path) -> str:
    names = [str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths[:_NAMES_SHOWN]]
    more = f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else ""
    return ", ".join(names) + more


def entries_beside(folder: Path, taken: Iterable[Path]) -> list[Path]:
    tops = {path.relative_to(folder).parts[:1] for path in taken if path.is_relative_to(folder)}
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and (entry.name,) not in tops)


def _walk(root: Path) -> list[Path]:
    """The files under `root` that are not hidden, in an order that is the same on every machine.

    Each folder is entered once. A link that leads back up is listed like a file, and not followed.
    """

    def fail(error: OSError) -> None:
        raise error

    found, entered = [], set()
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        here = Path(folder)
        real = here.resolve()
        if here != root and any(inner.resolve().is_relative_to(real) for inner in (here.parent, root)):
            found.append(here)
            subfolders.clear()
        elif real in entered:
            subfolders.clear()
        else:
            entered.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            found += [here / name for name in names if not name.startswith(".")]
    return sorted(found)


def _entries_named_for(folder: Path, split: str, readable: Readable) -> list[Path]:
    """The subfolder `val` with val2 and so on, or else files such as val.txt and val-003.jsonl."""
    entries = sorted(entry for entry in folder.iterdir() if entry.is_dir() or readable(entry))
    if splits.kind_of_split(split):
        numbered = [entry for entry in entries if splits.is_numbered(entry.name, split)]
    else:
        numbered = []  # The split v1 does not own v12.
    if (folder / split).exists():
        return sorted({folder / split, *numbered})
    if not (named := [entry for entry in entries if splits.is_named_for(entry.name, split)]):
        return []
    if splits.kind_of_split(split):
        _require_one_kind(folder, [entry.relative_to(folder) for entry in named])
    return sorted({*named, *numbered})


def _files_of_split(folder: Path, split: str, files: Sequence[Path]) -> list[Path]:
    """By a word anywhere in their paths, as in wiki.valid.txt or en/val/a.txt. Empty if the folder has no splits."""
    if not (kind := splits.kind_of_split(split)):
        own_word = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])", re.IGNORECASE)
        if found := [file for file in files if own_word.search(str(file.with_suffix("")))]:
            return found
    if not splits.has_splits(files):
        return []
    found = [file for file in files if kind in splits.kinds(file)]
    found = [file for file in found if split.lower() in splits.split_words(file)] or found
    _require_one_kind(folder, found)
    if len({frozenset(splits.split_words(file)) for file in found}) > 1:
        raise _ambiguous(f"the split `{split}`", folder, f"It could be any of {listed(found, Path())}.")
    if found:
        return found
    if kind == splits.TRAIN and (unnamed := [file for file in files if not splits.kinds(file)]):
        held_out = listed([file for file in files if splits.is_held_out(file)], Path())
        cause = (
            f"Some are named like held-out data ({held_out}), and the rest like no split ({listed(unnamed, Path())})."
        )
        raise _ambiguous(f"the split `{split}`", folder, cause)
    raise _missing(folder, split, [folder / file for file in files])


def _require_one_kind(folder: Path, files: Sequence[Path]) -> None:
    if mixed := [file for file in files if len(splits.kinds(file)) > 1]:
        raise _ambiguous("in which split", folder, f"More than one split is named in {listed(mixed, Path())}.")


def _ambiguous(what: str, folder: Path, cause: str) -> ComposerExtError:
    return ComposerExtError(f"It is not clear which files of {folder} are {what}.", cause, _RENAME, id="data-ambiguous")


def _missing(folder: Path, split: str, present: Sequence[Path]) -> ComposerExtError:
    return ComposerExtError(
        f"There is no split `{split}` in {folder}.",
        f"It has {listed(present, folder)}.",
        "Set the dataset's `split` to one that is there, or add it. `eval_loader=null` turns evaluation off.",
        id="split-missing",
    )


def _data_files(found: Sequence[Path], root: Path, readable: Readable) -> list[Path]:
    if shards := [file.parent for file in found if file.name == MDS_INDEX]:
        raise ComposerExtError(
            f"{root} is not one dataset.",
            f"It has MDS shards in {listed(shards, Path())}.",
            "Point `local`, with `split` if that is set, at one folder that has an index.json.",
            id="data-ambiguous",
        )
    if not (files := [file for file in found if readable(file) and file.is_file()]):
        raise ComposerExtError(
            f"There is no data in {root}.",
            f"This loader does not read files such as {found[0].name}." if found else "The folder is empty.",
            "Point `local` at .jsonl, .json, .parquet or .arrow files, at MDS shards, or for the text loader at .txt. "
            "For CSV, set `hf_name: csv` and hf_kwargs.data_files.",
            id="data-missing",
        )
    return files
