"""Preempt training at random moments, resume it each time, and compare its end with an unbroken run's.

    python -m benchmarks.signals [--signals 20] [--seed 0]

The run is that of benchmarks/kills.py, made longer, with evaluations and a loader's worker. SIGTERM or SIGUSR1 goes to
one rank, or to every process of the job. Rank 0 writes down each step, so a lost step would be there twice.
The exit status is 1 unless no step is lost, and every run ends with the same bits in its weights.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest.mock import patch

import psutil
from composer import Callback, Logger, State, Trainer

from benchmarks.turns import print_table
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.config.run import RunConfig
from composer_ext.train.run import run
from tests.ranks import free_port
from tests.train.saving.kills import Layout, become_rank, ending, settings

LAYOUTS = [Layout(1, "full", True), Layout(2, "full"), Layout(2, "sharded"), Layout(2, "sharded", True)]
STEPS_A_SIGNAL = 6


def train_rank(rank: int, layout: Layout, port: int, folder: Path, batches: int) -> None:
    become_rank(rank, layout, port, folder)

    class WriteDownSteps(Callback):
        def after_train_batch(self, state: State, logger: Logger) -> None:
            if rank == 0:
                with folder.with_suffix(".steps").open("a") as steps:
                    steps.write(".")

    def build(config: RunConfig, callbacks: list[Callback]) -> Trainer:
        return build_trainer(config, callbacks=[*callbacks, WriteDownSteps()])

    yaml = settings(folder, layout) | {"max_duration": f"{batches}ba", "save_interval": "3ba"}
    yaml["train_loader"] |= {"num_workers": 1}
    yaml["eval_loader"] = {"name": "text", "dataset": {"local": "builtin", "split": "val"}}
    with patch("composer_ext.train.run.build_trainer", build):
        run(parse_config(yaml | {"eval_interval": "4ba", "eval_subset_num_batches": 3}))


def start(layout: Layout, folder: Path, batches: int) -> list[BaseProcess]:
    folder.with_suffix(".steps").touch()
    context, port = multiprocessing.get_context("forkserver"), free_port()
    ranks = [context.Process(target=train_rank, args=(n, layout, port, folder, batches)) for n in range(layout.ranks)]
    for rank in ranks:
        rank.start()
    return list(ranks)


def statuses(ranks: list[BaseProcess]) -> list[int | None]:
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def steps_taken(folder: Path) -> int:
    return folder.with_suffix(".steps").stat().st_size


def saved_batch(folder: Path) -> int:
    link = folder / "latest"
    return int(link.readlink().name.split("-")[1].removeprefix("ba")) if link.is_symlink() else 0


def preempt(layout: Layout, folder: Path, batches: int, chance: random.Random) -> list[object]:
    """The signal comes a random part of a step after start-up has begun, or after one of the first three steps."""
    ranks = start(layout, folder, batches)
    steps, last_step = chance.randrange(4), time.monotonic()
    while not (folder / ".lock").exists() and ranks[0].is_alive():
        time.sleep(0.002)
    seconds_a_step = 0.3
    for taken in range(steps_taken(folder), steps_taken(folder) + steps):
        while steps_taken(folder) == taken and ranks[0].is_alive():
            time.sleep(0.002)
        seconds_a_step, last_step = min(time.monotonic() - last_step, 0.3), time.monotonic()
    time.sleep(chance.uniform(0, 1.5 * seconds_a_step))
    number, rank = chance.choice([signal.SIGTERM, signal.SIGUSR1]), chance.choice([*range(layout.ranks), None])
    targets = [psutil.Process(it.pid) for it in (ranks if rank is None else [ranks[rank]])]
    workers = [child for target in targets for child in target.children()] if rank is None else []
    for process in (*workers, *targets):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
    return [number.name, "every process" if rank is None else f"rank {rank}", statuses(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--signals", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Ranks fork from a process that has the imports.
    multiprocessing.set_forkserver_preload(["composer_ext.train.run", "composer_ext.core.fp8.torchao", "torch._dynamo"])
    chance, rows, failures = random.Random(arguments.seed), [], 0
    with tempfile.TemporaryDirectory() as root:
        for index, layout in enumerate(LAYOUTS):
            signals = len(range(index, arguments.signals, len(LAYOUTS)))
            batches = STEPS_A_SIGNAL * signals + 1
            unbroken, folder = Path(root, f"unbroken{index}"), Path(root, f"preempted{index}")
            statuses(start(layout, unbroken, batches))
            for _ in range(signals):
                rows.append([layout, *preempt(layout, folder, batches, chance)])
                rows[-1] += [steps_taken(folder), saved_batch(folder)]
                failures += steps_taken(folder) != saved_batch(folder)
            statuses(start(layout, folder, batches))
            same = ending(folder)[1] == ending(unbroken)[1] and steps_taken(folder) == batches
            print(f"{layout}, after {signals} signals: {'as' if same else 'NOT as'} the unbroken run.", flush=True)
            failures += not same
    print_table(["Ranks and saves", "Signal", "To", "Exit statuses", "Steps taken", "Steps saved"], rows)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
