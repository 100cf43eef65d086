"""The start of a dataset, in a scratch folder, so that a rehearsal is quick and leaves the original untouched."""

from pathlib import Path
from typing import Any

from composer_ext.train.config.data import BUILTIN, StreamConfig
from composer_ext.train.data.documents import MAX_ROW_CHARACTERS
from composer_ext.train.data.files import select_files
from composer_ext.train.data.mds import is_mds

_FILES, _BYTES_A_FILE = 4, 2**20


def sampled(source: StreamConfig, mirror: Path) -> tuple[dict[str, Any], bool]:
    """The source's settings for a rehearsal, and whether some of its text was left out.

    What is copied goes to its absolute path under `mirror`.
    """
    settings = source.model_dump(exclude_none=True, exclude_defaults=True)
    if source.remote:  # With no `local`, shards go to the cache, which is the scratch folder's.
        return settings | {"local": None}, False
    local = Path(str(source.local)).expanduser().resolve()
    if source.local == BUILTIN or not local.exists():
        return settings, False
    copy = mirror / local.relative_to(local.anchor)
    if is_mds(source):
        # Compressed shards are unpacked beside themselves: here, beside links to them.
        folder = copy / (source.split or "")
        if not folder.exists():
            folder.mkdir(parents=True)
            for shard in (local / (source.split or "")).iterdir():
                (folder / shard.name).symlink_to(shard)
        return settings | {"local": str(copy)}, False

    files = select_files(local, source.split).read
    if sum(file.stat().st_size for file in files) <= 2 * _FILES * _BYTES_A_FILE:
        return settings, False
    for file in files[:_FILES]:
        target = copy / file.relative_to(local)
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as text:
            target.write_bytes(text.read(_BYTES_A_FILE) + text.readline(MAX_ROW_CHARACTERS))
    return settings | {"local": str(copy)}, True
