"""A corpus's documents, in pieces, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.data.rows import (
    Advance,
    Row,
    Table,
    first_surrogate,
    kind_of,
    read_rows,
    read_text,
    require_utf8,
    shown,
)

_PIECE_CHARACTERS = 2**16
# Up to the last single space between two words: a cut there leaves every word's tokens as they are.
_WHOLE_WORDS = re.compile(r".*\S(?= \S)", re.DOTALL)

# Some text, and whether its document ends with it.
Piece = tuple[str, bool]


def read_pieces(part: Path | Table, column: str, advance: Advance) -> Iterator[Piece]:
    """A .txt file is one document, and so is each row of anything else."""
    if isinstance(part, Path) and kind_of(part) == ".txt":
        yield from read_text(part, _txt, advance)
        return
    empty_rows, first_empty = 0, ""
    for row in read_rows(part, [column], advance):
        text = _text_of(row, column)
        if not text.strip():
            empty_rows, first_empty = empty_rows + 1, first_empty or row.place
            continue
        yield from cut_document(text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
    if empty_rows:
        warn(
            f"{first_empty}: `{column}` is empty. Such rows are left out ({empty_rows:,} in this file).",
            id="rows-empty",
        )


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
            require_utf8(path, line, chunk)
            line += chunk.count("\n")
            yield chunk if started else re.sub(r"\A\s*\n", "", chunk)
            started = started or not chunk.isspace()

    for text, last in cut_document(chunks()):
        if text := text.rstrip() if last else text:
            yield text, last


def _text_of(row: Row, column: str) -> str:
    fix = "Mend or remove the row."
    if column not in row.values:
        cause = f"It has no `{column}` key. Its keys are {list(row.values)[:10]}."
        fix = "Set the dataset's `column` to the key with the text. Chats and prompts need `name: finetuning`."
    elif not isinstance(text := row.values[column], str):
        cause = f"`{column}` is {shown(text)}, not a string."
    elif half := first_surrogate(text):
        cause, fix = f"`{column}` has {half!a}, which is half of a character.", "Remove that escape."
    else:
        return text
    raise ComposerExtError(f"{row.place}: the row has no usable text.", cause, fix, id="row-without-text")
