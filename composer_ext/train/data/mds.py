"""Samples from MDS shards, which mosaicml-streaming downloads, unpacks and decodes.

Its StreamingDataset is not used. That class coordinates ranks through shared memory, which outlives a killed job and
then blocks the next one. Here they coordinate through file locks, which the system frees.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from os import W_OK, access
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError, missing_extra, warn
from composer_ext.train.config.data import StreamConfig
from composer_ext.train.data.cache import cache_folder, digest
from composer_ext.train.data.files import MDS_INDEX, announce, entries_beside
from composer_ext.train.data.source import Sample, SampleFormat
from composer_ext.train.data.tokenizer import Tokenizer

_READ_ATTEMPTS = 8


def is_mds(stream: StreamConfig) -> bool:
    with suppress(OSError):  # Reading the folder as text then says what is wrong with it.
        return bool(stream.remote) or Path(str(stream.local), stream.split or "", MDS_INDEX).expanduser().is_file()
    return False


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


class MDSSource:
    """Rows with a `tokens` or a `text` column, as llm-foundry's converters write them. A row is a sample."""

    def __init__(
        self, config: StreamConfig, tokenizer: Tokenizer, form: SampleFormat, bytes_dtype: str, limit: DiskLimit | None
    ) -> None:
        try:
            from streaming.base.world import World
        except ImportError:
            raise missing_extra("Reading MDS shards", "mosaicml-streaming", "streaming") from None
        self._config, self._tokenizer, self._form, self._bytes_dtype = config, tokenizer, form, bytes_dtype
        self._local = Path(config.local or cache_folder() / "mds" / digest(config.remote)).expanduser().resolve()
        remote = config.remote
        if remote and ":/" not in remote:
            remote = str(Path(remote).expanduser().resolve())
        # Shards that are their own remote must never be deleted.
        self._remote = None if remote == str(self._local) else remote
        self._limit = limit if self._remote else None
        self._ready: set[int] = set()
        self.name = "/".join(filter(None, [(self._remote or str(self._local)).rstrip("/"), config.split]))
        self.origins = {self.name: (0.0, 1.0)}

        folder = self._local / (config.split or "")
        with self._explained(MDS_INDEX):
            if self._remote:
                folder.mkdir(parents=True, exist_ok=True)
            with _lock(folder / MDS_INDEX) if self._remote else nullcontext():
                self._claim(folder)
                shards = self._stream().get_shards(World(1, 1, 1, 0), allow_unsafe_types=False)
        self._listed = {folder / file.basename for shard in shards for file in (shard.raw_data, shard.zip_data) if file}
        self._shards = [shard for shard in shards if len(shard)]
        if not self._shards:
            raise ComposerExtError(
                f"There is no data in {self.name}.",
                "Its index lists no sample.",
                "Convert it again.",
                id="data-missing",
            )
        self.shard_sizes = np.array([len(shard) for shard in self._shards])
        self._ends = np.cumsum(self.shard_sizes)
        if self._limit:
            self._limit.shards += self._shards
        first, length = self._row(0), form.length
        contents = [(len(shard), shard.raw_data.bytes, shard.raw_data.hashes) for shard in self._shards]
        self.identity = digest([contents, length, self._ids(first)[:length].tolist()])
        if "text" in first:
            warn(
                f"{self.name} holds text, so each row is cut or padded to {length} tokens. --concat_tokens packs it.",
                id="rows-not-packed",
            )
        elif (stored := len(self._ids(first))) != length:
            outcome = "the rest of each is not used" if stored > length else "they are padded"
            warn(
                f"Rows of {self.name} have {stored} tokens and max_seq_len is {length}, so {outcome}.",
                id="row-length-differs",
            )

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Sample:
        return self._form.sample(self._ids(self._row(index)))

    def report(self, train: bool) -> None:
        """Say what is read, and name the shards that the index does not list. A remote is not searched for those."""
        folder, left = self._local / (self._config.split or ""), []
        if not self._remote:
            left = entries_beside(self._local, [folder]) if self._config.split else []
            unlisted = sorted({*folder.rglob("*.mds*")} - self._listed)
            left += [file for file in unlisted if not file.name.startswith(".") and file.parent.name != ".locks"]
        shards = f"the shards that {Path(self._config.split or '', MDS_INDEX)} lists"
        announce(self._local, self._config.split, shards, left, train)

    def _ids(self, row: dict[str, Any]) -> np.ndarray:
        if isinstance(text := row.get("text"), str | bytes):
            tokenizer, text = self._tokenizer, text if isinstance(text, str) else text.decode()
            return np.concatenate([tokenizer.opening, *tokenizer.encode([text]), tokenizer.closing]).astype(np.int64)
        if isinstance(tokens := row.get("tokens"), bytes):
            with self._explained(f"`tokens` as {self._bytes_dtype} (the dataset's token_encoding_type)"):
                return np.frombuffer(tokens, self._bytes_dtype)
        if isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "iu":
            return tokens
        raise ComposerExtError(
            f"{self.name} is not pretraining data.",
            f"It needs a `tokens` column of integers or a `text` column, and has {', '.join(row)}.",
            "Convert it with llm-foundry's convert_dataset_json.py. For fine-tuning, see docs/llm-foundry.md.",
            id="data-columns",
        )

    def _row(self, index: int) -> dict[str, Any]:
        number = int(np.searchsorted(self._ends, index, side="right"))
        shard = self._shards[number]
        with self._explained(shard.raw_data.basename):
            for _ in range(_READ_ATTEMPTS):
                if number not in self._ready:
                    self._prepare(shard)
                    self._ready.add(number)
                with suppress(FileNotFoundError):  # Another process made room in the cache.
                    return shard[index - int(self._ends[number]) + len(shard)]
                self._ready.remove(number)
            raise FileNotFoundError("It is deleted as soon as it arrives. Is cache_limit too low?")

    def _prepare(self, shard: Any) -> None:
        file = _raw_file(shard)
        if self._limit and not file.exists():
            self._limit.make_room_for(shard)
        with _lock(file) if self._remote or shard.compression else nullcontext():
            try:
                if self._remote or shard.compression:
                    self._stream().prepare_shard(shard)
                if (size := file.stat().st_size) != shard.raw_data.bytes:
                    raise ValueError(f"It has {size:,} bytes, and the index says {shard.raw_data.bytes:,}.")
            except Exception:
                if self._remote:
                    shard.evict()  # Streaming leaves a bad download in place, and would trust it the next time.
                raise

    def _claim(self, folder: Path) -> None:
        """Streaming trusts whatever is in `local`, even if it came from another remote."""
        if not self._remote or not access(folder, W_OK):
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

    def _stream(self) -> Any:
        """Made for each use, since a cloud client does not survive a worker's fork."""
        from streaming import Stream

        keys = {"split", "download_retry", "download_timeout", "validate_hash", "keep_zip"}
        return Stream(local=str(self._local), remote=self._remote, **self._config.model_dump(include=keys))

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except ComposerExtError:
            raise
        except Exception as error:  # Each cloud's library has exceptions of its own.
            raise ComposerExtError(
                f"{part} of {self.name} can't be read.",
                f"{type(error).__name__}: {error}",
                "Check the dataset's `local`, `remote` and `split`, and that the shards are whole.",
                id="shard-unreadable",
            ) from None


def _raw_file(shard: Any) -> Path:
    return Path(shard.dirname, shard.split, shard.raw_data.basename)


def _lock(file: Path) -> AbstractContextManager[Any]:
    """Nothing changes in a read-only folder, so it needs no lock."""
    if not access(file.parent, W_OK):
        return nullcontext()
    (file.parent / ".locks").mkdir(exist_ok=True)
    return FileLock(file.parent / ".locks" / file.name)
