"""The cache of fine-tuning examples, as the rows that training takes.

After the header come the tokens, as 32 bits each: the id, whether an example starts there, and whether it is learnt.
Then come the positions at which the rows start and end, as 64 bits each, and then a summary in JSON.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from composer_ext.train.data.cache import CacheFile, writing
from composer_ext.train.data.examples import Example

VERSION = 1
_TOKEN, _POSITION = np.dtype("<u4"), np.dtype("<u8")
_LEARNT, _STARTS, _FLAG_BITS = 1, 2, 2


@dataclass
class Summary:
    """What became of the data, kept so that every run can report it."""

    rows_read: int = 0
    examples: int = 0
    tokens: int = 0
    learnt: int = 0
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each kind of note, how many rows of the data got it, and the place of the first."""


class StoredRow(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray
    starts: np.ndarray


class ExampleFile(CacheFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, VERSION)
        self._rows, self._positions_at = self.header["rows"], self.header["count"] * _TOKEN.itemsize
        summary_at = self._positions_at + (self._rows + 1) * _POSITION.itemsize
        self.summary = Summary(**json.loads(self.read(summary_at, self.size - summary_at)))

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> StoredRow:
        span = self.read(self._positions_at + index * _POSITION.itemsize, 2 * _POSITION.itemsize)
        start, stop = np.frombuffer(span, _POSITION).tolist()
        tokens = np.frombuffer(self.read(start * _TOKEN.itemsize, (stop - start) * _TOKEN.itemsize), _TOKEN)
        return StoredRow(tokens >> _FLAG_BITS, tokens & _LEARNT > 0, tokens & _STARTS > 0)


def write_examples(path: Path, rows: Iterable[Sequence[Example]], summary: Summary, stamp: str) -> None:
    """`summary` is stored as it is once `rows` is used up."""
    content, count, row_count, largest_id = hashlib.sha256(), 0, 0, 0
    with writing(path) as (file, header), tempfile.TemporaryFile(dir=path.parent) as positions:
        positions.write(bytes(_POSITION.itemsize))
        for row in rows:
            for ids, learnt in row:
                tokens = (ids.astype(_TOKEN) << _FLAG_BITS) | learnt
                tokens[0] |= _STARTS
                file.write(tokens.tobytes())
                content.update(tokens.tobytes())
                count, largest_id = count + len(ids), max(largest_id, int(ids.max()))
            end = count.to_bytes(_POSITION.itemsize, "little")
            positions.write(end)
            content.update(end)
            row_count += 1
        positions.seek(0)
        shutil.copyfileobj(positions, file)
        file.write(json.dumps(asdict(summary)).encode())
        header |= {"version": VERSION, "count": count, "rows": row_count, "largest_id": largest_id}
        header |= {"identity": content.hexdigest(), "stamp": stamp}
