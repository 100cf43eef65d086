"""Put examples together in rows of a fixed length. None is split or left out."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence

from composer_ext.train.data.examples import Example

# Examples are packed about this many tokens at a time, and at least this many rows, so that memory stays flat.
_WINDOW_TOKENS, _WINDOW_ROWS = 2**21, 64


def pack(examples: Iterable[Example], length: int, most: int) -> Iterator[list[Example]]:
    """Rows of up to `length` tokens and `most` examples."""
    window: list[Example] = []
    tokens = 0
    for example in examples:
        window.append(example)
        tokens += len(example.ids) + 32  # A short example still costs two arrays.
        if tokens >= max(_WINDOW_TOKENS, _WINDOW_ROWS * length):
            yield from _best_fit(window, length, most)
            window, tokens = [], 0
    yield from _best_fit(window, length, most)


def _best_fit(examples: Sequence[Example], length: int, most: int) -> Iterator[list[Example]]:
    """From the longest down, each example joins the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # The free tokens and the number of each open row, sorted.
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index].ids)):
        size = len(examples[index].ids)
        if (at := bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(index)
        if len(rows[row]) < most:
            insort(rooms, (room - size, row))
    # Back in the order of the data, so that a run does not see all the long examples first.
    for row_of_indices in sorted(rows):
        yield [examples[index] for index in sorted(row_of_indices)]
