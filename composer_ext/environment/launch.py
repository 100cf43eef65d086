"""How this process was started: by a launcher, by srun, or alone. Nothing here imports torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from composer_ext.errors import ComposerExtError

# `composer` and torchrun set all four. A job script that exports one or two of them has not started a launcher.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
# SLURM numbers the steps of a batch script and of salloc's shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Launch:
    variables: dict[str, str]
    """What torch and Composer need in the environment, and no launcher has set."""
    tasks_per_node: tuple[int, ...] = ()
    """Empty unless srun's tasks are the ranks."""


def find_launch(environment: Mapping[str, str]) -> Launch:
    """Raises if this process is one of several that would each train alone."""
    tasks = _srun_tasks(environment)
    # srun sets PMI's size too. mpirun, inside an allocation, starts its daemons as the tasks of a step.
    mpi_size = next((_number(environment, name) for name in _MPI_SIZES if name in environment), tasks)
    starter, processes = ("srun", tasks) if mpi_size == tasks else ("mpirun", mpi_size)
    if all(name in environment for name in _LAUNCHER_VARIABLES):
        _require_one_job(environment, starter, processes)
    elif processes > 1 and starter == "mpirun":
        raise _unconnected(starter, processes, "Ranks are not taken from MPI's variables.")
    elif processes > 1:
        return _from_srun(environment, tasks)
    return Launch({})


def _srun_tasks(environment: Mapping[str, str]) -> int:
    """A job's own shell has SLURM_NTASKS and SLURM_PROCID too, so only a step's variables count."""
    if not {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"} <= environment.keys():
        return 1
    if not 0 <= _number(environment, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP or _typed_at_a_prompt(environment):
        return 1
    return _number(environment, "SLURM_STEP_NUM_TASKS")


def _typed_at_a_prompt(environment: Mapping[str, str]) -> bool:
    """`srun --ntasks=8 --pty bash` is a step of eight tasks, and only one of them runs what the user types."""
    if "SLURM_PTY_PORT" not in environment or (task := _number(environment, "SLURM_TASK_PID")) == os.getpid():
        return False
    try:
        # The variable is inherited by any job that is started from that shell, so it is not proof by itself.
        return all(argument.startswith("-") for argument in psutil.Process(task).cmdline()[1:])
    except psutil.Error:  # A container does not see the task that started it.
        return False


def _require_one_job(environment: Mapping[str, str], starter: str, processes: int) -> None:
    """Each of the other processes must have given the job at least one rank."""
    rank, world_size, _, local_size = (_number(environment, name) for name in _LAUNCHER_VARIABLES)
    own = environment.get("SLURM_PROCID") if starter == "srun" else _mpi_rank(environment)
    set_by_a_wrapper = world_size == processes and str(rank) == own
    if not set_by_a_wrapper and world_size - local_size < processes - 1:
        cause = f"This one started a launcher, whose job has {world_size} ranks, {local_size} of them its own."
        raise _unconnected(starter, processes, cause)


def _mpi_rank(environment: Mapping[str, str]) -> str | None:
    return next(filter(None, (environment.get(name.replace("SIZE", "RANK")) for name in _MPI_SIZES)), None)


def _unconnected(starter: str, processes: int, cause: str) -> ComposerExtError:
    return ComposerExtError(
        f"{starter} started {processes} processes that would train apart, as separate jobs.",
        cause,
        "Under SLURM, start one task for each GPU and no launcher: srun composer-ext train YAML\n"
        "Or start one launcher on each node, and give it the number of nodes, its node's rank and the first node's "
        "address, as docs/sharding.md shows.",
        id="unconnected-ranks",
    )


def _from_srun(environment: Mapping[str, str], tasks: int) -> Launch:
    counts = _expanded(_text(environment, "SLURM_STEP_TASKS_PER_NODE"))
    node, local_rank = _number(environment, "SLURM_NODEID"), _number(environment, "SLURM_LOCALID")
    if sum(counts) != tasks or node >= len(counts) or local_rank >= counts[node]:
        raise _unreadable(
            f"SLURM_STEP_TASKS_PER_NODE={environment['SLURM_STEP_TASKS_PER_NODE']} does not describe {tasks} tasks, "
            f"with task {local_rank} on node {node}."
        )
    # Not SLURM_PROCID, which may go round the nodes: Composer and hybrid sharding need a node's ranks side by side.
    rank, local_size = sum(counts[:node]) + local_rank, counts[node]
    if re.fullmatch(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")):
        # Composer takes the local rank as the GPU's index, so a task that sees only its own GPU counts as a node.
        node, local_rank, local_size = rank, 0, 1
    first_node = _first_host(_text(environment, "SLURM_STEP_NODELIST")) if len(counts) > 1 else "127.0.0.1"
    # Jobs that share a node, and steps that run side by side, get different ports.
    step = _number(environment, "SLURM_JOB_ID") + 997 * _number(environment, "SLURM_STEP_ID")
    variables = {
        **dict(zip(_LAUNCHER_VARIABLES, (rank, tasks, local_rank, local_size), strict=True)),
        "NODE_RANK": node,
        "MASTER_ADDR": environment.get("MASTER_ADDR") or first_node,
        "MASTER_PORT": environment.get("MASTER_PORT") or _PORTS[step % len(_PORTS)],
    }
    return Launch({name: str(value) for name, value in variables.items()}, counts)


def _expanded(counts: str) -> tuple[int, ...]:
    """`8(x2),4` is (8, 8, 4)."""
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts)
    return tuple(int(count) for count, times in runs for _ in range(int(times or 1)))


def _first_host(hosts: str) -> str:
    """That of `rack[3-4]-gpu[07,09],big1` is `rack3-gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _text(environment: Mapping[str, str], name: str) -> str:
    if not environment.get(name):
        raise _unreadable(f"{name} is not set.")
    return environment[name]


def _number(environment: Mapping[str, str], name: str) -> int:
    try:
        return int(_text(environment, name))
    except ValueError:
        raise _unreadable(f"{name}={environment[name]} is not a whole number.") from None


def _unreadable(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "This process can't tell its rank from its environment.",
        cause,
        "Let the variables of srun or the launcher reach it unchanged. A heterogeneous SLURM job needs a launcher.",
        id="rank-variables",
    )
