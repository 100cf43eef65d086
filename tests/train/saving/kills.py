"""Kill real training at a chosen moment, resume it, and compare its end with an unbroken run's."""

import itertools
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from composer_ext.train.config.load import parse_config
from composer_ext.train.run import run
from tests.ranks import free_port


class Layout(NamedTuple):
    ranks: int
    kind: str
    in_background: bool = False

    def __str__(self) -> str:
        return f"{self.ranks} {self.kind} {'background' if self.in_background else 'blocking'}"


LAYOUTS = [Layout(*kind, way) for kind in [(1, "full"), (2, "full"), (2, "sharded")] for way in (False, True)]
FILE_OPERATIONS = {"open", "os.mkdir", "os.rename", "os.symlink", "os.remove", "os.rmdir", "shutil.rmtree"}


@dataclass
class Kill:
    rank: int
    # So many seconds after this rank's n-th file operation in the save folder.
    operation: int
    delay: float


@dataclass
class Trial:
    layout: Layout
    kill: Kill
    left: list[str]
    same: bool


def settings(folder: Path, layout: Layout) -> dict[str, Any]:
    model = {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "vocab_size": 256, "resid_pdrop": 0.1}
    return {
        "run_name": "kills",
        "max_seq_len": 16,
        "model": {"name": "mpt_causal_lm", "init_device": "meta", **model},
        "algorithms": {"fp8_ckpt": {"fp8": {"backend": "emulated"}, "check": False}},
        "tokenizer": {"name": "bytes"},
        "train_loader": {"name": "text", "dataset": {"local": "builtin", "shuffle": True}},
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-2},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "2ba"},
        "max_duration": "8ba",
        "train_subset_num_batches": 4,
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 2,
        "fsdp_config": {"state_dict_type": layout.kind},
        "save_in_background": layout.in_background,
        "save_folder": str(folder),
        "save_interval": "2ba",
        "save_latest_filename": "latest",
        "save_num_checkpoints_to_keep": 2,
        "autoresume": True,
        "log_to_console": False,
    }


def become_rank(rank: int, layout: Layout, port: int, folder: Path) -> None:
    for name, value in {"RANK": rank, "WORLD_SIZE": layout.ranks}.items():
        os.environ[name] = os.environ[f"LOCAL_{name}"] = str(value)
    os.environ.update(NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    torch.set_num_threads(1)


def train_rank(rank: int, layout: Layout, port: int, folder: Path, kill: Kill | None) -> None:
    become_rank(rank, layout, port, folder)
    moments: list[float] = []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in FILE_OPERATIONS and f"{folder}/" in str(arguments) and "signal_file" not in str(arguments):
            if kill and (kill.rank, kill.operation) == (rank, len(moments)):
                death = threading.Timer(kill.delay, os.kill, (os.getpid(), signal.SIGKILL))
                death.start() if kill.delay else death.run()
            moments.append(time.monotonic())

    sys.addaudithook(watch)
    run(parse_config(settings(folder, layout)))
    Path(f"{folder}.rank{rank}").write_text(f"{len(moments)} {moments[-1] - moments[0] if moments else 0}")


def launch(layout: Layout, folder: Path, kill: Kill | None = None) -> bool:
    """Run the ranks, and kill the rest as soon as one is killed. Whether one was."""
    port = free_port()
    context = multiprocessing.get_context("forkserver")
    ranks = [
        context.Process(target=train_rank, args=(rank, layout, port, folder, kill)) for rank in range(layout.ranks)
    ]
    for process in ranks:
        process.start()
    while (alive := [process for process in ranks if process.is_alive()]) and not any(it.exitcode for it in ranks):
        multiprocessing.connection.wait([process.sentinel for process in alive])
    failed_unasked = kill is None and any(process.exitcode for process in ranks)
    for process in ranks:
        process.kill()
        process.join()
    if failed_unasked:
        raise RuntimeError(f"A run failed by itself:\n{Path(f'{folder}.log').read_text()}")
    return kill is not None and ranks[kill.rank].exitcode == -signal.SIGKILL


def ending(folder: Path) -> tuple[list[str], dict[str, bytes]]:
    """The folder's files and the final weights. Composer's own signal files are empty litter that nothing reads."""
    file = folder / "latest"
    if file.is_dir():
        dcp_to_torch_save(file, file := folder.with_suffix(".pt"))
    weights = torch.load(file, weights_only=False)["state"]["model"]
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if "signal_file" not in path.name)
    return files, {name: weight.numpy().tobytes() for name, weight in weights.items()}


def trials(layout: Layout, root: Path, chance: random.Random) -> Iterator[Trial]:
    unbroken = root / "unbroken"
    launch(layout, unbroken)
    expected = ending(unbroken)
    seen = [Path(f"{unbroken}.rank{rank}").read_text().split() for rank in range(layout.ranks)]
    in_a_save = True
    for number in itertools.count():
        rank = chance.choices(range(layout.ranks), [int(operations) for operations, _ in seen])[0]
        delay = 0 if in_a_save else chance.uniform(0, float(seen[0][1]) / 3)
        kill, folder = Kill(rank, chance.randrange(int(seen[rank][0])), delay), root / str(number)
        if launch(layout, folder, kill):  # A long delay can outlast the run.
            left = sorted(path.name for path in folder.iterdir())
            launch(layout, folder)
            yield Trial(layout, kill, left, ending(folder) == expected)
            in_a_save = not in_a_save
