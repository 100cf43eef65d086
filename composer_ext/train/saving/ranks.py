"""`parallel.outcomes` for work on the checkpoints' files: the system's errors, too, reach every rank."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from composer.utils import dist
from torch.distributed.checkpoint import CheckpointException

from composer_ext.errors import ComposerExtError
from composer_ext.parallel import outcomes

T = TypeVar("T")


def from_every_rank(work: Callable[[], T]) -> list[T]:
    return outcomes.from_every_rank(partial(_on_files, work))


def from_first_rank(work: Callable[[], T]) -> T:
    return outcomes.from_rank(0, partial(_on_files, work))


def first_failure(error: BaseException) -> tuple[int, BaseException]:
    """A rank and its error. torch's sharded checkpoints raise the errors of all ranks as one."""
    if not isinstance(error, CheckpointException):
        return dist.get_global_rank(), error
    rank = min(error.failures)
    return rank, error.failures[rank][0]


def _on_files(work: Callable[[], T]) -> T:
    try:
        return work()
    except OSError as error:
        raise ComposerExtError(
            "The checkpoints' folder can't be used.",
            f"On rank {dist.get_global_rank()}: {error}",
            "Check that it is mounted on every node, and that this user may read and write it.",
            id="checkpoint-folder",
        ) from error
