"""Read the rows of a data file, each with its place, and never the whole file at once.

The `datasets` library can't say on which line a JSON row is, so JSON is read here.
"""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from io import TextIOWrapper
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from composer_ext.errors import ComposerExtError, first_line, missing_extra

COMPRESSIONS = (".gz", ".zst", ".zstd")
MAX_ROW_CHARACTERS = 2**26
_TEXT_KINDS, _TABLE_KINDS = (".txt", ".jsonl", ".json"), (".parquet", ".arrow")
_READ_CHARACTERS, _TABLE_ROWS = 2**16, 256
_NOT_SPACE = re.compile(r"\S")


class Row(NamedTuple):
    place: str
    """For messages: the file and line, or the row where there are no lines."""
    values: dict[str, Any]


Advance = Callable[[int], None]
"""Told of the bytes read."""
Table = Callable[[Collection[str]], Iterator[Row]]
"""Rows that are not in a file of ours to read, given the columns that are wanted."""


def kind_of(path: Path) -> str:
    """.jsonl for a.jsonl and for a.jsonl.gz. Empty for a file that can't be read."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        inner = path.with_suffix("").suffix.lower()
        return inner if inner in _TEXT_KINDS else ""
    return suffix if suffix in _TEXT_KINDS + _TABLE_KINDS else ""


def read_rows(part: Path | Table, columns: Collection[str], advance: Advance) -> Iterator[Row]:
    """A table's other columns are not read, and have the value None."""
    if not isinstance(part, Path):
        yield from part(columns)
    elif kind_of(part) in _TABLE_KINDS:
        yield from _table(part, columns)
        advance(part.stat().st_size)
    else:
        parse = _json_list if kind_of(part) == ".json" and _starts_a_list(part) else _json_lines
        yield from read_text(part, parse, advance)


def read_text(path: Path, parse: Callable[[Path, TextIO], Iterator[Any]], advance: Advance) -> Iterator[Any]:
    """What `parse` makes of the file's text."""
    with _explained(path), path.open("rb") as stored:
        unpacked: Any = stored
        if path.suffix.lower() == ".gz":
            unpacked = gzip.GzipFile(fileobj=stored)
        elif path.suffix.lower() in COMPRESSIONS:
            # zstandard's reader would take a file that was cut short for a whole one.
            unpacked = from_hf_extra("pyarrow", str(path)).CompressedInputStream(stored, "zstd")
        with TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape") as file:
            done = 0
            for item in parse(path, file):
                if (position := stored.tell()) > done:
                    advance(position - done)
                    done = position
                yield item


def from_hf_extra(module: str, reading: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise missing_extra(f"Reading {reading}", "datasets", "hf") from None


def table_rows(
    name: str, names: Iterable[str], batches: Iterable[dict[str, list[Any]]], first: int = 1
) -> Iterator[Row]:
    """`batches` have the wanted ones of the columns `names`."""
    unread, numbers = dict.fromkeys(names), count(first)
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield Row(f"{name}, row {next(numbers)}", unread | dict(zip(batch, map(_unfilled, values), strict=True)))


def wanted_columns(names: list[str], columns: Collection[str]) -> list[str]:
    """At least one, so that a table with none of `columns` still has rows to report."""
    return [name for name in names if name in columns] or names[:1]


def first_surrogate(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return text[error.start]
    return ""


def require_utf8(path: Path, line: int, text: str) -> None:
    """`text` starts on `line`."""
    # Bytes that are not UTF-8 were read as surrogates. UTF-16 and binary files are full of NULs.
    if bad := first_surrogate(text) or ("\0" if "\0" in text else ""):
        line += text.count("\n", 0, text.index(bad))
        raise ComposerExtError(
            f"{path}, line {line}: the file is not UTF-8 text.",
            f"It has the byte 0x{ord(bad) & 0xFF:02x} there, so it is binary or in another encoding.",
            "Save it as UTF-8, with no NUL bytes.",
            id="data-encoding",
        )


def shown(value: Any) -> str:
    """The start of a row's value, for a message."""
    return json.dumps(value, default=repr)[:60]


def _unfilled(value: Any) -> Any:
    """Arrow gives each object of a column every key that any of them has, filled with null."""
    if isinstance(value, dict):
        return {key: _unfilled(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_unfilled(item) for item in value]
    return value


def _table(path: Path, columns: Collection[str]) -> Iterator[Row]:
    datasets, arrow, parquet = (from_hf_extra(name, str(path)) for name in ("datasets", "pyarrow", "pyarrow.parquet"))
    with _explained(path, arrow.ArrowException, ValueError), path.open("rb") as file:
        if kind_of(path) == ".parquet":
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            schema = reader.schema_arrow
            batches = reader.iter_batches(_TABLE_ROWS, columns=wanted_columns(schema.names, columns), use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(file)
            schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
            schema = batches.schema
        wanted = wanted_columns(schema.names, columns)
        # `datasets` stores some columns in an encoding of its own, such as messages of mixed types as JSON.
        features = datasets.Features.from_arrow_schema(
            arrow.schema([schema.field(name) for name in wanted], schema.metadata)
        )
        decoded = (
            features.decode_batch(batch.select(wanted).slice(start, _TABLE_ROWS).to_pydict())
            for batch in batches
            for start in range(0, len(batch), _TABLE_ROWS)
        )
        yield from table_rows(str(path), schema.names, decoded)


def _json_lines(path: Path, file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(text.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            cause = f"A row may have at most {MAX_ROW_CHARACTERS:,} characters."
            raise ComposerExtError(
                f"{path}, line {line}: the row is too long.", cause, "Put one row on each line.", id="row-too-long"
            )
        require_utf8(path, line, text)
        # Files joined with `cat` keep their byte-order marks.
        if not (text := text.removeprefix("\ufeff")).strip():
            continue
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            raise _not_json(path, line, f"{error.msg}: column {error.pos + 1}") from None
        except (ValueError, RecursionError) as error:
            raise _not_json(path, line, str(error)) from None
        yield _row(f"{path}, line {line}", values)


def _starts_a_list(path: Path) -> bool:
    (start,) = read_text(path, lambda _, file: iter([file.read(_READ_CHARACTERS)]), lambda _: None)
    return start.lstrip().startswith("[")


def _json_list(path: Path, file: TextIO) -> Iterator[Row]:
    """The items of one long list, which json.load would hold in memory all at once."""
    text, at, line, decoder = "", 0, 1, json.JSONDecoder()

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_ROW_CHARACTERS or not (more := file.read(max(_READ_CHARACTERS, len(text) - at))):
            return False
        require_utf8(path, line + text.count("\n", at), more)
        text, at = text[at:] + more, 0
        return True

    def move_to(position: int) -> None:
        nonlocal at, line
        at, line = position, line + text.count("\n", at, position)

    def next_character() -> str:
        while not (found := _NOT_SPACE.search(text, at)):
            move_to(len(text))
            if not read_more():
                return ""
        move_to(found.start())
        return found[0]

    next_character()
    for number in count(1):
        move_to(at + 1)  # Past the opening bracket, or a comma.
        if next_character() == "]":
            break
        while True:
            try:
                values, end = decoder.raw_decode(text, at)
                break
            except json.JSONDecodeError as error:
                if not read_more():
                    raise _not_json(path, line + text.count("\n", at, error.pos), error.msg) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(path, line, str(error)) from None
        yield _row(f"{path}, line {line} (row {number})", values)
        move_to(end)
        if next_character() != ",":
            break
    if next_character() != "]":
        raise _not_json(path, line, "Expected a comma, or the list's closing bracket")
    move_to(at + 1)
    if next_character():
        raise _not_json(path, line, "There is more after the list's closing bracket")


def _row(place: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise ComposerExtError(
            f"{place}: the row has no usable text.",
            f"It is {shown(values)}, not an object.",
            'Write each row as an object, such as {"text": "..."}. A list of them belongs in a .json file.',
            id="row-without-text",
        )
    return Row(place, values)


def _not_json(path: Path, line: int, cause: str) -> ComposerExtError:
    fix = "Write each row as an object on one line. A .json file may also be one list of objects."
    return ComposerExtError(f"{path}, line {line}: the row is not JSON.", f"{cause}.", fix, id="row-not-json")


@contextmanager
def _explained(path: Path, *more: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, *more)
    try:
        yield
    except expected as error:
        cause = f"{getattr(error, 'strerror', None) or first_line(error).rstrip('.')}."
        raise ComposerExtError(
            f"{path} can't be read.", cause, "Mend or remove the file.", id="data-unreadable"
        ) from None
