"""Read .txt and .jsonl files in pieces, so that no file has to fit in memory."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import TextIO

from composer_ext.errors import ComposerExtError, warn

SUFFIXES = (".txt", ".jsonl")
MAX_ROW_CHARACTERS = 2**26
_PIECE_CHARACTERS = 2**16
# Up to the last single space between two words: a cut there leaves every word's tokens as they are.
_WHOLE_WORDS = re.compile(r".*\S(?= \S)", re.DOTALL)

# Some text, and whether its document ends with it.
Piece = tuple[str, bool]


def read_pieces(path: Path, advance: Callable[[int], None]) -> Iterator[Piece]:
    """A .txt file is one document, and so is each row of a .jsonl file. `advance` is told of the bytes read."""
    try:
        with path.open("rb") as binary, TextIOWrapper(binary, "utf-8-sig", "surrogateescape") as file:
            done = 0
            for piece in _jsonl(path, file) if path.suffix.lower() == ".jsonl" else _txt(path, file):
                if (position := binary.tell()) > done:
                    advance(position - done)
                    done = position
                yield piece
    except OSError as error:
        raise ComposerExtError(
            f"{path} can't be read.", f"{error.strerror}.", "Mend or remove the file.", id="data-unreadable"
        ) from None


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """One document, in pieces of a bounded size."""
    held = ""
    for chunk in chunks:
        if len(held) >= _PIECE_CHARACTERS and chunk.strip():
            words = _WHOLE_WORDS.match(held)
            end = words.end() if words else len(held)
            yield held[:end], False
            held = held[end:]
        held += chunk
    if held:
        yield held, True


def _txt(path: Path, file: TextIO) -> Iterator[Piece]:
    def chunks() -> Iterator[str]:
        line, started = 1, False
        while chunk := file.read(_PIECE_CHARACTERS):
            _require_utf8(path, line, chunk)
            line += chunk.count("\n")
            yield chunk if started else re.sub(r"\A\s*\n", "", chunk)
            started = started or not chunk.isspace()

    for text, last in cut_document(chunks()):
        if text := text.rstrip() if last else text:
            yield text, last


def _jsonl(path: Path, file: TextIO) -> Iterator[Piece]:
    empty_rows, first_empty = 0, 0
    for line, row in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(row.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            cause = f"A row may have at most {MAX_ROW_CHARACTERS:,} characters."
            raise ComposerExtError(
                f"{path}, line {line}: the row is too long.", cause, "Put one document on each line.", id="row-too-long"
            )
        _require_utf8(path, line, row)
        # Files joined with `cat` keep their byte-order marks.
        if not (row := row.removeprefix("\ufeff")).strip():
            continue
        text = _text_of(row, f"{path}, line {line}")
        if not text.strip():
            empty_rows, first_empty = empty_rows + 1, first_empty or line
            continue
        yield from cut_document(text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
    if empty_rows:
        warn(
            f"{path}, line {first_empty}: `text` is empty. Such rows are left out ({empty_rows:,} in this file).",
            id="rows-empty",
        )


def _text_of(row: str, place: str) -> str:
    fix = 'Write each document on one line, as {"text": "..."}.'
    try:
        record = json.loads(row)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.pos + 1}." if isinstance(error, json.JSONDecodeError) else f"{error}."
        raise ComposerExtError(f"{place}: the row is not JSON.", cause, fix, id="row-not-json") from None
    if not isinstance(record, dict):
        cause = "It is not an object."
    elif "text" not in record:
        cause = f"It has no `text` key. Its keys are {list(record)[:10]}."
    elif not isinstance(record["text"], str):
        cause = f"`text` is {json.dumps(record['text'])[:60]}, not a string."
    elif half := _first_surrogate(record["text"]):
        cause, fix = f"`text` has {half!a}, which is half of a character.", "Remove that escape."
    else:
        return record["text"]
    raise ComposerExtError(f"{place}: the row has no usable text.", cause, fix, id="row-without-text")


def _first_surrogate(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return text[error.start]
    return ""


def _require_utf8(path: Path, first_line: int, text: str) -> None:
    # Bytes that are not UTF-8 were read as surrogates. UTF-16 and binary files are full of NULs.
    if bad := _first_surrogate(text) or ("\0" if "\0" in text else ""):
        line = first_line + text.count("\n", 0, text.index(bad))
        raise ComposerExtError(
            f"{path}, line {line}: the file is not UTF-8 text.",
            f"It has the byte 0x{ord(bad) & 0xFF:02x} there, so it is binary or in another encoding.",
            "Save it as UTF-8, with no NUL bytes.",
            id="data-encoding",
        )
