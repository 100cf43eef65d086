"""Which split a file's name puts it in. Pure functions of paths that are relative to the data folder."""

import re
from collections.abc import Sequence
from pathlib import Path

TRAIN = "train"
_KINDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")
_STARTS_AS_SPLIT = re.compile(r"(train(ing)?|val|valid|validation|eval|dev|test)([-._]|\Z)", re.IGNORECASE)


def words(name: str) -> list[str]:
    """Digits, punctuation and capitals divide words: wikiTrain2.txt has wiki, train and txt."""
    return [word.lower() for word in _WORD.findall(name)]


def split_words(path: Path) -> set[str]:
    """The words that name the file's split. The outermost name that is clear decides, so train/test.txt is `train`."""
    named = [found for part in path.parts if (found := _KINDS.keys() & words(part))]
    return next((found for found in named if len({_KINDS[word] for word in found}) == 1), set().union(*named))


def kinds(path: Path) -> set[str]:
    """Train, validation or test. More than one if the name is ambiguous, and none if it names no split."""
    return {_KINDS[word] for word in split_words(path)}


def is_held_out(path: Path) -> bool:
    return bool(kinds(path) - {TRAIN})


def kind_of_split(split: str) -> str | None:
    return _KINDS.get(split.lower())


def is_named_for(name: str, split: str) -> bool:
    """val.txt, val-003.jsonl and val_3.txt are named for `val`."""
    return bool(re.match(rf"{re.escape(split)}([-.]|_[0-9])", name))


def is_numbered(name: str, split: str) -> bool:
    """val2.txt and `Val 2` go on from `val`."""
    return bool(re.fullmatch(rf"{re.escape(split)}[-_ ]?[0-9]+(\.\w+)?(\.gz|\.zstd?)?", name, re.IGNORECASE))


def has_splits(files: Sequence[Path]) -> bool:
    """Whether the names are meant as splits. Among many books, the_acid_test.txt is only a title."""
    if any(_STARTS_AS_SPLIT.match(file.parts[0]) for file in files):
        return True

    def rest(file: Path) -> tuple[str, ...]:
        return tuple(word for word in words(str(file)) if word not in _KINDS)

    named = [file for file in files if kinds(file)]
    held_out = [file for file in named if is_held_out(file)]
    if {rest(file) for file in named if not is_held_out(file)} & set(map(rest, held_out)):
        return True  # wiki.train.txt and wiki.valid.txt
    return bool(held_out) and 2 * len(named) >= len(files) and len({frozenset(kinds(file)) for file in files}) > 1
