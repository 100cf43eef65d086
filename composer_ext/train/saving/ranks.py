"""File work on some ranks, whose result or failure all ranks share. None is left waiting for one that has stopped."""

from collections.abc import Callable
from typing import TypeVar

from composer.utils import dist

from composer_ext.errors import ComposerExtError

T = TypeVar("T")


def from_every_rank(work: Callable[[], T]) -> list[T]:
    outcome: T | ComposerExtError
    try:
        outcome = work()
    except ComposerExtError as error:
        outcome = error
    except OSError as error:
        outcome = ComposerExtError(
            "The checkpoints' folder can't be used.",
            f"On rank {dist.get_global_rank()}: {error}",
            "Check that it is mounted on every node, and that this user may read and write it.",
            id="checkpoint-folder",
        )
    results = []
    for shared in dist.all_gather_object(outcome):
        if isinstance(shared, ComposerExtError):
            raise shared
        results.append(shared)
    return results


def from_first_rank(work: Callable[[], T]) -> T:
    return from_every_rank(work if dist.get_global_rank() == 0 else lambda: None)[0]  # type: ignore[return-value]
