"""Download MDS shards before the samples in them are needed."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from composer_ext.train.data.shards import Shards


def prefetching(
    numbers: Iterator[int], locate: Callable[[int], tuple[Shards | None, int]], ahead: int
) -> Iterator[int]:
    """The same sample numbers, while a thread fetches the shards of the next `ahead`.

    `locate` gives a sample's shards, if it has any, and its row in them. A failed download is not reported here: the
    reader tries again when it gets there, and explains the error.
    """
    thread = ThreadPoolExecutor(1, "prefetch")
    waiting: deque[int] = deque()
    asked: set[tuple[Shards, int]] = set()
    try:
        for number in numbers:
            shards, row = locate(number)
            if shards is not None and (shards, shard := shards.shard_of(row)) not in asked:
                asked.add((shards, shard))
                thread.submit(shards.prefetch, shard)
            waiting.append(number)
            if len(waiting) > ahead:
                yield waiting.popleft()
        yield from waiting
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
