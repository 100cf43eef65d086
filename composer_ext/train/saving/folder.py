"""Putting a checkpoint into the save folder so that a crash at any moment leaves a whole one as the latest.

A checkpoint is written into a hidden staging folder. Once all of it is on disk, a mark beside it says where it
belongs. With no mark the staging folder is litter. With one, `publish` finishes the job, in this run or the next:
each of its steps is one rename, and can be repeated.
"""

import os
import shutil
from pathlib import Path

_PREFIX = ".saving-"
_MARK, _NEW_RECORD, _LINK, _TRASH = ".whole", ".record", ".link", ".trash"


def staging_folder(folder: Path, batch: int) -> Path:
    # A name for each save: another node may still have the last one's folder in its cache.
    return folder / f"{_PREFIX}{batch}"


def record_path(checkpoint: Path) -> Path:
    return checkpoint.parent / ".records" / f"{checkpoint.name}.json"


def mark_whole(staging: Path, name: Path, record: str) -> None:
    """Mark `staging / name`, a file or a folder of shards, as complete."""
    (staging / _NEW_RECORD).write_text(record, encoding="utf-8")
    for path in staging.rglob("*"):
        _flush(path)
    draft = staging / f"{_MARK}.draft"
    draft.write_text(str(name), encoding="utf-8")
    _flush(draft)
    _rename(draft, staging / _MARK)


def publish(staging: Path, latest: Path | None) -> None:
    """Move a whole checkpoint to its place, and point `latest` at it."""
    name = (staging / _MARK).read_text(encoding="utf-8")
    source, target = staging / name, staging.parent / name
    if source.exists():
        if target.is_dir():  # A rename replaces a file, but not a folder.
            _rename(target, staging / _TRASH)
        _rename(source, target)
    if (staging / _NEW_RECORD).exists():
        _rename(staging / _NEW_RECORD, record_path(target))
    if latest is not None:
        _replace_link(staging, latest, os.path.relpath(target, latest.parent))
    (staging / _MARK).unlink()
    shutil.rmtree(staging)


def publish_pending(folder: Path, latest: Path | None) -> None:
    """Finish a save that was whole when its run was killed."""
    for mark in list(folder.glob(f"{_PREFIX}*/{_MARK}")):
        publish(mark.parent, latest)


def point_link(folder: Path, latest: Path, checkpoint: Path) -> None:
    """`checkpoint` is a resolved path."""
    scratch = folder / f"{_PREFIX}link"
    scratch.mkdir(exist_ok=True)
    _replace_link(scratch, latest, os.path.relpath(checkpoint, latest.parent.resolve()))
    scratch.rmdir()


def set_aside(folder: Path, checkpoint: Path) -> Path:
    """Free a damaged checkpoint's name for the run to save under again, and keep what is left of it."""
    aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
    discard(folder, aside)
    _rename(checkpoint, aside)
    if record_path(checkpoint).exists():
        _rename(record_path(checkpoint), record_path(aside))
    return aside


def sweep(folder: Path) -> None:
    """Delete what unfinished saves and deletions left."""
    for staging in list(folder.glob(f"{_PREFIX}*")):
        if not (staging / _MARK).exists():
            shutil.rmtree(staging, ignore_errors=True)


def discard(folder: Path, checkpoint: Path) -> None:
    """Delete a checkpoint, without ever leaving part of it under its name."""
    record_path(checkpoint).unlink(missing_ok=True)
    if checkpoint.is_dir():
        shutil.rmtree(checkpoint.replace(folder / f"{_PREFIX}old"))
    else:
        checkpoint.unlink(missing_ok=True)


def _replace_link(scratch: Path, latest: Path, target: str) -> None:
    link = scratch / _LINK
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    _rename(link, latest)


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
