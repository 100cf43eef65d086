"""Putting a checkpoint into the save folder so that a crash at any moment leaves a whole one as the latest.

A checkpoint is written into a hidden staging folder. Once all of it is on disk, a record beside it says where it
belongs. With no record the staging folder is litter. With one, `publish` finishes the job, in this run or the next:
each of its steps is one rename, and can be repeated.
"""

import os
import shutil
from pathlib import Path

_PREFIX = ".saving-"
_RECORD, _LINK, _TRASH = ".whole", ".link", ".trash"


def staging_folder(folder: Path, batch: int) -> Path:
    # A name for each save: another node may still have the last one's folder in its cache.
    return folder / f"{_PREFIX}{batch}"


def mark_whole(staging: Path, name: Path) -> None:
    """Record that `staging / name`, a file or a folder of shards, is complete."""
    for path in staging.rglob("*"):
        _flush(path)
    draft = staging / f"{_RECORD}.draft"
    draft.write_text(str(name), encoding="utf-8")
    _flush(draft)
    _rename(draft, staging / _RECORD)


def publish(staging: Path, latest: Path | None) -> None:
    """Move a whole checkpoint to its place, and point `latest` at it."""
    name = (staging / _RECORD).read_text(encoding="utf-8")
    source, target = staging / name, staging.parent / name
    if source.exists():
        if target.is_dir():  # A rename replaces a file, but not a folder.
            _rename(target, staging / _TRASH)
        _rename(source, target)
    if latest is not None:
        link = staging / _LINK
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(target, latest.parent))
        _rename(link, latest)
    (staging / _RECORD).unlink()
    shutil.rmtree(staging)


def publish_pending(folder: Path, latest: Path | None) -> None:
    """Finish a save that was whole when its run was killed."""
    for record in list(folder.glob(f"{_PREFIX}*/{_RECORD}")):
        publish(record.parent, latest)


def sweep(folder: Path) -> None:
    """Delete what unfinished saves and deletions left."""
    for staging in list(folder.glob(f"{_PREFIX}*")):
        if not (staging / _RECORD).exists():
            shutil.rmtree(staging, ignore_errors=True)


def discard(folder: Path, checkpoint: Path) -> None:
    """Delete a checkpoint, without ever leaving part of it under its name."""
    if checkpoint.is_dir():
        shutil.rmtree(checkpoint.replace(folder / f"{_PREFIX}old"))
    else:
        checkpoint.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    _flush(target.parent)


def _flush(path: Path) -> None:
    """So that a power cut, too, keeps the order of the steps."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
