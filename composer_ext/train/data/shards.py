"""MDS shards, which mosaicml-streaming downloads, unpacks and decodes.

Ranks coordinate through file locks, which the system frees when a job is killed.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError, missing_extra
from composer_ext.train.config.data import StreamConfig
from composer_ext.train.data.cache import cache_folder
from composer_ext.train.data.corpus import digest
from composer_ext.train.data.files import MDS_INDEX, announce, entries_beside

_READ_ATTEMPTS = 8
# One download at a time in a process, so that two can't take the same room in the cache. A fork waits for it: the
# child would otherwise inherit whichever locks the downloading thread holds, with no thread to free them.
_DOWNLOADING = threading.Lock()
os.register_at_fork(
    before=_DOWNLOADING.acquire, after_in_parent=_DOWNLOADING.release, after_in_child=_DOWNLOADING.release
)


class DiskLimit:
    """Keeps a loader's downloaded shards within `cache_limit`. Shards are used in the order they came."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.shards: list[Any] = []

    def require_room(self, block: int) -> None:
        sizes = [shard.get_max_size() for shard in self.shards]
        per_sample = sum(sizes) / max(sum(map(len, self.shards)), 1)
        needed = min(sum(sizes), 1.5 * block * per_sample + 4 * max(sizes, default=0))
        if self._size < needed:
            raise ComposerExtError(
                f"The dataset's cache_limit, {format_size(self._size)}, is too small.",
                f"The shards in use at one time take up to {format_size(needed)}, and would be fetched over and over.",
                "Raise cache_limit, or lower shuffle_block_size.",
                id="cache-limit",
            )

    def make_room_for(self, wanted: Any) -> None:
        present = []
        for shard in self.shards:
            with suppress(FileNotFoundError):
                present.append((_raw_file(shard).stat().st_mtime_ns, shard))
        used = wanted.get_max_size() + sum(shard.get_max_size() for _, shard in present)
        for _, shard in sorted(present, key=lambda item: item[0]):
            if used <= self._size:
                break
            with _lock(_raw_file(shard)), suppress(FileNotFoundError):
                shard.evict()
            used -= shard.get_max_size()


class Shards:
    """The rows of one MDS data set."""

    def __init__(self, config: StreamConfig, limit: DiskLimit | None = None) -> None:
        try:
            from streaming.base.world import World
        except ImportError:
            raise missing_extra("Reading MDS shards", "mosaicml-streaming", "streaming") from None
        self._config = config
        self._local = Path(config.local or cache_folder() / "mds" / digest(config.remote)).expanduser().resolve()
        remote = config.remote
        if remote and ":/" not in remote:
            remote = str(Path(remote).expanduser().resolve())
        # Shards that are their own remote must never be deleted.
        self._remote = None if remote == str(self._local) else remote
        self._limit = limit if self._remote else None
        self._ready: set[int] = set()
        self.name = "/".join(filter(None, [(self._remote or str(self._local)).rstrip("/"), config.split]))

        folder = self._local / (config.split or "")
        with explained(MDS_INDEX, self.name):
            if self._remote:
                folder.mkdir(parents=True, exist_ok=True)
            with _lock(folder / MDS_INDEX) if self._remote else nullcontext():
                self._claim(folder)
                shards = self.stream().get_shards(World(1, 1, 1, 0), allow_unsafe_types=False)
        self._listed = {folder / file.basename for shard in shards for file in (shard.raw_data, shard.zip_data) if file}
        self._shards = [shard for shard in shards if len(shard)]
        if not self._shards:
            raise ComposerExtError(
                f"There is no data in {self.name}.",
                "Its index lists no sample.",
                "Convert it again.",
                id="data-missing",
            )
        self.sizes = np.array([len(shard) for shard in self._shards])
        self._ends = np.cumsum(self.sizes)
        if self._limit:
            self._limit.shards += self._shards
        self.contents = [(len(shard), shard.raw_data.bytes, shard.raw_data.hashes) for shard in self._shards]
        self.need_fetching = bool(self._remote) or any(shard.compression for shard in self._shards)
        self.index_file = folder / MDS_INDEX

    def __len__(self) -> int:
        return int(self._ends[-1])

    def report(self, train: bool) -> None:
        """Say what is read, and name the shards that the index does not list. A remote is not searched for those."""
        folder, left = self._local / (self._config.split or ""), []
        if not self._remote:
            left = entries_beside(self._local, [folder]) if self._config.split else []
            unlisted = sorted({*folder.rglob("*.mds*")} - self._listed)
            left += [file for file in unlisted if not file.name.startswith(".") and file.parent.name != ".locks"]
        shards = f"the shards that {Path(self._config.split or '', MDS_INDEX)} lists"
        announce(self._local, self._config.split, shards, left, train)

    def shard_of(self, index: int) -> int:
        return int(np.searchsorted(self._ends, index, side="right"))

    def prefetch(self, number: int) -> None:
        """Fetch a shard that is soon needed, unless another process is doing so."""
        if not _raw_file(self._shards[number]).exists():
            with suppress(Timeout):
                self._prepare(self._shards[number], wait=False)

    def row(self, index: int) -> dict[str, Any]:
        number = self.shard_of(index)
        shard = self._shards[number]
        with explained(shard.raw_data.basename, self.name):
            for _ in range(_READ_ATTEMPTS):
                if number not in self._ready:
                    self._prepare(shard)
                    self._ready.add(number)
                with suppress(FileNotFoundError):  # Another process made room in the cache.
                    return shard[index - int(self._ends[number]) + len(shard)]
                self._ready.remove(number)
            raise FileNotFoundError("It is deleted as soon as it arrives. Is cache_limit too low?")

    def _prepare(self, shard: Any, wait: bool = True) -> None:
        file = _raw_file(shard)
        with nullcontext() if file.exists() else _DOWNLOADING:
            if self._limit and not file.exists():
                self._limit.make_room_for(shard)
            with _lock(file, wait) if self._remote or shard.compression else nullcontext():
                try:
                    if self._remote or shard.compression:
                        self.stream().prepare_shard(shard)
                    if (size := file.stat().st_size) != shard.raw_data.bytes:
                        raise ValueError(f"It has {size:,} bytes, and the index says {shard.raw_data.bytes:,}.")
                except Exception:
                    if self._remote:
                        shard.evict()  # Streaming leaves a bad download in place, and would trust it the next time.
                    raise

    def _claim(self, folder: Path) -> None:
        """Streaming trusts whatever is in `local`, even if it came from another remote."""
        if not self._remote or not os.access(folder, os.W_OK):
            return
        record = folder / ".locks" / "remote"
        if record.exists() and (folder / MDS_INDEX).exists() and record.read_text() != digest(self.name):
            raise ComposerExtError(
                f"{self.name} would not be read.",
                f"{folder} holds shards from another remote.",
                "Give each remote a `local` folder of its own, or delete this one.",
                id="remote-unused",
            )
        if not (folder / MDS_INDEX).exists():
            record.write_text(digest(self.name))

    def stream(self, **weight: Any) -> Any:
        """Streaming's own object. It is made for each use, since a cloud client does not survive a worker's fork."""
        from streaming import Stream

        keys = {"split", "download_retry", "download_timeout", "validate_hash", "keep_zip"}
        return Stream(local=str(self._local), remote=self._remote, **self._config.model_dump(include=keys), **weight)


@contextmanager
def explained(part: str, name: str) -> Iterator[None]:
    try:
        yield
    except ComposerExtError:
        raise
    except Exception as error:  # Each cloud's library has exceptions of its own.
        raise ComposerExtError(
            f"{part} of {name} can't be read.",
            f"{type(error).__name__}: {error}",
            "Check the dataset's `local`, `remote` and `split`, and that the shards are whole.",
            id="shard-unreadable",
        ) from None


def _raw_file(shard: Any) -> Path:
    return Path(shard.dirname, shard.split, shard.raw_data.basename)


def _lock(file: Path, wait: bool = True) -> AbstractContextManager[Any]:
    """Nothing changes in a read-only folder, so it needs no lock."""
    if not os.access(file.parent, os.W_OK):
        return nullcontext()
    (file.parent / ".locks").mkdir(exist_ok=True)
    return FileLock(file.parent / ".locks" / file.name, timeout=-1 if wait else 0)
