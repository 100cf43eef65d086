"""Tokenize on all cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from composer_ext.errors import ComposerExtError

Job = TypeVar("Job")
Result = TypeVar("Result")
# So few jobs are done before the processes would have started.
_FEW_JOBS = 4


def on_all_cores(function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map(function, jobs)`, with only a few jobs in memory at a time.

    torch's DataLoader is the pool, because its workers end when their parent is killed. Those of multiprocessing
    would live on, and keep the cache locked.
    """
    jobs, cores = iter(jobs), _cores()
    first = list(islice(jobs, max(cores, _FEW_JOBS + 1)))
    if len(first) <= _FEW_JOBS or cores == 1:
        yield from map(function, chain(first, jobs))
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Otherwise every worker prints that it was forked.
    pool = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=chain(first, jobs),
        collate_fn=lambda result: result,
        num_workers=min(cores, len(first)),
        worker_init_fn=lambda _: os.environ.update(TOKENIZERS_PARALLELISM="false"),
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    for result in pool:
        if isinstance(result, ComposerExtError):
            raise result
        yield result


def _cores() -> int:
    """Those that this process may use, which under SLURM are not all the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._function(job)
        except ComposerExtError as error:
            return error  # Raised here, it would become a traceback.
