"""What is stored beside each checkpoint: whose it is, the settings that it was trained with, and its checksums."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from composer.utils import dist

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.saving.folder import record_path
from composer_ext.train.saving.ranks import from_every_rank, from_first_rank

VERSION = 1
# A file has a CRC-32 for each piece of this size, so that threads can share one large file. It is part of the format.
PIECE_BYTES = 2**28
_READ_BYTES, _THREADS = 2**20, 8


@dataclass
class Record:
    run_name: str
    saved_at: float
    settings: dict[str, Any]
    # By path within the checkpoint, which is "." for a full one: the size, and each piece's checksum.
    files: dict[str, dict[str, Any]]

    def text(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}) + "\n"


def read_record(checkpoint: Path) -> Record | None:
    """None for a checkpoint of the first release or of another saver, and for one that was copied alone."""
    path = record_path(checkpoint)
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) > VERSION:
            raise ComposerExtError(
                f"{checkpoint} was saved by a newer composer-ext.",
                f"Its record has version {version}, and this release reads up to {VERSION}.",
                f"Upgrade composer-ext, or delete {path} to load the checkpoint unchecked.",
                id="newer-format",
            )
        return Record(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        warn(f"{path} is damaged, so the checksums of {checkpoint} are not checked.", id="record-damaged")
        return None


def fingerprint(file: Path) -> dict[str, Any]:
    size = file.stat().st_size
    with ThreadPoolExecutor(_THREADS) as pool:
        return {"size": size, "crc32": list(pool.map(partial(_checksum, file), range(0, size, PIECE_BYTES)))}


def _checksum(file: Path, start: int) -> int:
    crc = 0
    with file.open("rb") as stream:
        stream.seek(start)
        for _ in range(PIECE_BYTES // _READ_BYTES):
            crc = zlib.crc32(stream.read(_READ_BYTES), crc)
    return crc


def find_damage(checkpoint: Path, record: Record) -> str | None:
    """How the checkpoint differs from what was saved. Every rank calls this, and reads its share of the files.

    A file that can't be read is an error and not damage: the fault may be one node's, and may pass.
    """

    def wrong_size() -> str | None:
        for name, saved in record.files.items():
            if not (file := checkpoint / name).is_file():
                return f"{file} is missing."
            if (size := file.stat().st_size) != saved["size"]:
                return f"{file} has {size:,} bytes, and was saved with {saved['size']:,}."
        return None

    def wrong_content() -> str | None:
        for name in sorted(record.files)[dist.get_global_rank() :: dist.get_world_size()]:
            if fingerprint(checkpoint / name) != record.files[name]:
                return f"{checkpoint / name} does not match its checksum."
        return None

    return from_first_rank(wrong_size) or next(filter(None, from_every_rank(wrong_content)), None)
