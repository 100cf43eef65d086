"""Samples from text: the built-in corpus, or the user's files."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from composer_ext.console import notice
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.data.cache import TokenFile, cached_tokens, digest, tokenize
from composer_ext.train.data.documents import SUFFIXES, cut_document
from composer_ext.train.data.tokenizer import Tokenizer

BUILTIN_NAME = "the built-in corpus"
_SPLIT_NAME = re.compile(r"(?P<train>train(ing)?)|(?P<held_out>val|valid|validation|eval|dev|test)", re.IGNORECASE)
_SHARD_SAMPLES = 256


class TextSource:
    """A run of tokens, cut into samples. Evaluation keeps the last, shorter one."""

    def __init__(
        self, name: str, files: Sequence[object], tokens: TokenFile | np.ndarray, span: range, length: int, train: bool
    ) -> None:
        self.name, self._tokens, self._span, self._length = name, tokens, span, length
        if isinstance(tokens, TokenFile):
            content, self.largest_id = tokens.identity, tokens.largest_id
        else:
            content, self.largest_id = hashlib.sha256(tokens.tobytes()).hexdigest(), int(tokens.max())
        self.identity = digest([content, span.start, span.stop, length])
        self.origins = {str(file): (span.start / len(tokens), span.stop / len(tokens)) for file in files}
        self._count = len(span) // length + (not train and len(span) % length > 1)
        self.shard_sizes = np.diff([*range(0, self._count, _SHARD_SAMPLES), self._count])
        if not self._count:
            raise ComposerExtError(
                f"There is too little text in {name}.",
                f"It has {len(span):,} tokens, and one sample needs {length:,}.",
                "Add text, or lower max_seq_len.",
                id="data-too-small",
            )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        sample = self._span[index * self._length : (index + 1) * self._length]
        return self._tokens[sample.start : sample.stop]


def builtin_source(split: str | None, tokenizer: Tokenizer, length: int, train: bool) -> TextSource:
    """The Python language reference, which comes with Python."""
    from pydoc_data.topics import topics

    # Its topics quote one another at length, which would put training text in the held-out part.
    paragraphs = dict.fromkeys(part.strip("\n") for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    tokens = np.concatenate(list(tokenize(cut_document(f"{part}\n\n" for part in paragraphs), tokenizer)))
    span = _divide(len(tokens), split or ("train" if train else "val"), BUILTIN_NAME)
    if train:
        notice(
            f"Training on {BUILTIN_NAME}: {len(span):,} tokens of Python's documentation, enough only to try things "
            "out. For real data, set the dataset's `local` (in the shipped YAMLs: variables.data_local=PATH)."
        )
    return TextSource(BUILTIN_NAME, [BUILTIN_NAME], tokens, span, length, train)


def text_source(local: Path, split: str | None, tokenizer: Tokenizer, length: int, train: bool) -> TextSource:
    own_split = _entries_of_split(local, split) if split and local.is_dir() else []
    files = _text_files(own_split or [local])
    name = f"{local} (split {split})" if split else str(local)
    tokens = cached_tokens(files, tokenizer)
    if not len(tokens):
        raise ComposerExtError(
            f"There is no text in {name}.", "Every file is empty or blank.", "Check `local`.", id="data-empty"
        )
    span = range(len(tokens))
    if split and not own_split:
        span = _divide(len(tokens), split, str(local))
        part = f"{'last' if span.start else 'first'} {len(span):,} of its {len(tokens):,} tokens"
        notice(f"{local} has no splits of its own, so `{split}` is the {part}.")
    return TextSource(name, files, tokens, span, length, train)


def _divide(count: int, split: str, name: str) -> range:
    """The last hundredth is held out; of a small corpus, up to a tenth."""
    cut = count - max(count // 100, min(count // 10, 2**16))
    if not (kind := _kind_of(split)):
        raise ComposerExtError(
            f"There is no split `{split}` in {name}.", "Nothing has that name.", "Use train or val.", id="split-missing"
        )
    return range(cut) if kind == "train" else range(cut, count)


def _kind_of(name: str) -> str | None:
    match = _SPLIT_NAME.fullmatch(re.split(r"[-._]", name)[0])
    return match.lastgroup if match else None


def _entries_of_split(folder: Path, split: str) -> list[Path]:
    """The subfolder `val`, or files such as val.txt and val-003.jsonl. Empty when the folder has no splits at all."""
    if (folder / split).exists():
        return [folder / split]
    entries = sorted(entry for entry in folder.iterdir() if entry.is_dir() or entry.suffix.lower() in SUFFIXES)
    found = [entry for entry in entries if re.match(rf"{re.escape(split)}([-.]|_[0-9])", entry.name)]
    others = [entry.name for entry in entries if _kind_of(entry.name) or (entry / "index.json").exists()]
    if others and not found:
        raise ComposerExtError(
            f"There is no split `{split}` in {folder}.",
            f"It has {', '.join(others[:10])}.",
            "Set the dataset's `split` to one that is there, or add it. `eval_loader=null` turns evaluation off.",
            id="split-missing",
        )
    return found


def _text_files(roots: list[Path]) -> list[Path]:
    found: list[Path] = []
    for root in roots:
        found += _walk(root) if root.is_dir() else [root]
    files = [file for file in found if file.suffix.lower() in SUFFIXES and file.is_file()]
    others = sorted({*found} - {*files})
    if shards := [str(file.parent) for file in others if file.name == "index.json"]:
        cause = f"It has MDS shards in subfolders: {', '.join(shards[:10])}."
        raise ComposerExtError(
            f"{roots[0]} is not one dataset.", cause, "Name a subfolder in the dataset's `split`.", id="data-ambiguous"
        )
    if not files:
        raise ComposerExtError(
            f"There is no data in {roots[0]}.",
            f"{others[0].name} is not a .txt or .jsonl file, or an MDS index." if others else "The folder is empty.",
            "Point `local` at a .txt or .jsonl file, a folder of them, or a folder of MDS shards.",
            id="data-missing",
        )
    if others:
        warn(f"Only .txt and .jsonl files are read. {len(others):,} left out, such as {others[0]}.", id="files-unused")
    return list(dict.fromkeys(file.resolve() for file in files))


def _walk(root: Path) -> list[Path]:
    """The files under `root` that are not hidden, in an order that is the same on every machine."""

    def fail(error: OSError) -> None:
        raise ComposerExtError(
            f"{error.filename} can't be read.", f"{error.strerror}.", "Mend or remove the folder.", id="data-unreadable"
        )

    found = []
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)
