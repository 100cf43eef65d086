"""Which checkpoint a run goes on from: the newest whole one of its own. Every rank calls these functions."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.saving.folder import point_link, record_path, set_aside
from composer_ext.train.saving.ranks import first_failure, from_first_rank
from composer_ext.train.saving.reading import saved_run_name
from composer_ext.train.saving.record import Record, find_damage, read_record


def newest_whole(
    folder: Path, found: Mapping[Path, Mapping[str, float]], link: Path | None, run_name: str
) -> Path | None:
    """`found` are the checkpoints that rank 0 sees, with the numbers in their names. The link moves to the result."""
    linked, records = from_first_rank(lambda: _newest_first(found, link))
    damaged: dict[Path, str] = {}
    for checkpoint, record in records.items():
        owner, damage = (record.run_name, None) if record else from_first_rank(partial(_look_inside, checkpoint))
        if owner not in (run_name, None):
            if checkpoint == linked:
                raise of_another_run(checkpoint, owner, run_name)
            continue
        if damage := (find_damage(checkpoint, record) if record else damage):
            damaged[checkpoint] = damage
            continue
        if checkpoint != linked:
            from_first_rank(partial(_go_back, folder, checkpoint, linked, link, damaged))
        return checkpoint
    # An unreadable file with no record and no link may be anything. The search for conflicts deals with it.
    if lost := [checkpoint for checkpoint in damaged if records[checkpoint] or checkpoint == linked]:
        raise ComposerExtError(
            f"`{run_name}` has no whole checkpoint in {folder}.",
            "\n".join(damaged[checkpoint] for checkpoint in lost),
            "Restore one from a copy. To start afresh, choose another `save_folder`, or empty this one.",
            id="checkpoint-damaged",
        )
    if link and linked:
        warn(f"{linked} is gone, and the run has no other checkpoint to resume from.", id="checkpoint-gone")
        from_first_rank(link.unlink)
    return None


def require_whole(checkpoint: Path, record: Record) -> None:
    if damage := find_damage(checkpoint, record):
        raise ComposerExtError(
            f"The checkpoint {checkpoint} is damaged.",
            damage,
            f"Load another, or restore it from a copy. If you changed it on purpose, delete {record_path(checkpoint)}.",
            id="checkpoint-damaged",
        )


def owner_of(checkpoint: Path) -> str | None:
    """The name of the run that saved it, read on this rank alone. None if it can't be read, or has only weights."""
    record = read_record(checkpoint)
    return record.run_name if record else _look_inside(checkpoint)[0]


def _newest_first(
    found: Mapping[Path, Mapping[str, float]], link: Path | None
) -> tuple[Path | None, dict[Path, Record | None]]:
    """The link's target, and the checkpoints. The highest batch is not the newest after a run has been rolled back."""
    linked = link.resolve() if link and (link.is_symlink() or link.exists()) else None
    counters = {path.resolve(): list(numbers.values()) for path, numbers in found.items()}
    if linked and linked.exists():
        counters.setdefault(linked, [])
    records = {path: read_record(path) for path in counters}

    def recency(path: Path) -> tuple[bool, float, list[float]]:
        record = records[path]
        return path == linked, record.saved_at if record else 0, counters[path]

    return linked, {path: records[path] for path in sorted(records, key=recency, reverse=True)}


def _look_inside(checkpoint: Path) -> tuple[str | None, str | None]:
    """The run's name in a checkpoint with no record, or else what is wrong with it."""
    try:
        return saved_run_name(checkpoint), None
    except (Exception, CheckpointException) as error:  # Unpickling damaged bytes can raise anything.
        _, cause = first_failure(error)
        if isinstance(cause, PermissionError | MemoryError | SystemExit):  # These say nothing about the checkpoint.
            raise cause from None
        return None, f"{checkpoint} can't be read: {str(error).strip().partition(chr(10))[0] or 'it is empty'}."


def _go_back(folder: Path, whole: Path, linked: Path | None, link: Path | None, damaged: dict[Path, str]) -> None:
    reasons = [
        f"{damage} It is kept as {set_aside(folder, checkpoint).name}." for checkpoint, damage in damaged.items()
    ]
    if linked not in damaged:
        reasons.insert(0, f"{linked} is gone." if linked else "There is no link to the newest checkpoint.")
    warn(f"{' '.join(reasons)} The run goes on from {whole}, its newest whole one.", id="resumed-from-earlier")
    if link:
        point_link(folder, link, whole)


def of_another_run(checkpoint: Path | str, owner: str | None, run_name: str) -> ComposerExtError:
    return ComposerExtError(
        f"`{run_name}` can't autoresume from {checkpoint}. Nothing was changed.",
        f"That checkpoint belongs to the run `{owner}`.",
        f"To go on with that run, set `run_name: {owner}`. For a new run, choose another `save_folder`; "
        "`load_path` lets it start from this checkpoint.",
        id="checkpoint-of-another-run",
    )
