"""Work on some ranks, whose result or error all ranks share. None is left waiting for one that has stopped."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from composer_ext.errors import ComposerExtError

T = TypeVar("T")


def from_every_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """What `work` returns on each rank. If it raises our error, every rank raises that of the lowest such rank."""
    if not dist.is_initialized():
        return [work()]
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, _outcome(work), group)
    return [_result(outcome) for outcome in outcomes]


def from_rank(rank: int, work: Callable[[], T]) -> T:
    """What `work` returns on that rank, or our error that it raises there, on every rank."""
    if not dist.is_initialized():
        return work()
    outcomes: list[Any] = [_outcome(work) if dist.get_rank() == rank else None]
    dist.broadcast_object_list(outcomes, rank)
    return _result(outcomes[0])


def _outcome(work: Callable[[], T]) -> T | ComposerExtError:
    try:
        return work()
    except ComposerExtError as error:
        return error


def _result(outcome: T | ComposerExtError) -> T:
    if isinstance(outcome, ComposerExtError):
        raise outcome
    return outcome
