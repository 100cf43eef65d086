"""Run a function on several gloo ranks."""

import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed
import torch.multiprocessing

# Ranks fork from a server that has imported Composer once. `tests.conftest` comes first: it installs the TE harness.
multiprocessing.set_forkserver_preload(["tests.conftest", "composer_ext.train.run", "torch._dynamo", "torchao.float8"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(world_size, function, *args):
    """What `function(*args)` returns on each rank. The function must be importable."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, free_port(), Path(folder), function, args)
        torch.multiprocessing.start_processes(_rank, arguments, world_size, start_method="forkserver")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(world_size)]


def _rank(rank, world_size, port, folder, function, args):
    os.environ.update(
        {"RANK": str(rank), "LOCAL_RANK": str(rank), "NODE_RANK": "0"},
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    torch.save(function(*args), folder / str(rank))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
