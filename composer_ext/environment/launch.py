"""How this process was started: by a launcher, by srun, or alone. Nothing here imports torch."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from composer_ext.errors import ComposerExtError, warn

# `composer` and torchrun set all four. A job script that exports one or two of them has not started a launcher.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
# A container's wrapper or a user's script may pass on only some of SLURM's variables. The most exact name comes first.
_STEP = ("SLURM_STEP_ID", "SLURM_STEPID")
_TASKS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
_TASKS_PER_NODE = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
_NODES = ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_HOSTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
_PLACE = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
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
    has_launcher = all(name in environment for name in _LAUNCHER_VARIABLES)
    tasks = _srun_tasks(environment, has_launcher)
    # srun sets PMI's size too. mpirun, inside an allocation, starts its daemons as the tasks of a step.
    mpi_size = _number(environment, *_MPI_SIZES, default=tasks)
    starter, processes = ("srun", tasks) if mpi_size == tasks else ("mpirun", mpi_size)
    if has_launcher:
        _require_one_job(environment, starter, processes)
    elif processes > 1 and starter == "mpirun":
        raise _unconnected(starter, processes, "Ranks are not taken from MPI's variables.")
    elif processes > 1:
        return _from_srun(environment)
    elif (allocated := _number(environment, *_TASKS, default=1)) > 1:
        warn(
            f"This process trains alone, in a SLURM job of {allocated} tasks. To use them all, run: "
            "srun composer-ext train YAML",
            id="tasks-idle",
        )
    return Launch({})


def _srun_tasks(environment: Mapping[str, str], has_launcher: bool) -> int:
    """How many tasks run this command, at least. A job's own shell has SLURM_NTASKS and task 0's place too."""
    tasks = _number(environment, *_TASKS, default=1)
    if place := max(_number(environment, name, default=0) for name in _PLACE):
        return max(tasks, place + 1)
    if _given(environment, *_STEP):
        is_task = 0 <= _number(environment, *_STEP) < _FIRST_SPECIAL_STEP and not _typed_at_a_prompt(environment)
    else:
        # sbatch marks its shell, and salloc's has no place. A launcher's other tasks, if any, are refused themselves.
        is_task = bool(_given(environment, *_PLACE)) and environment.get("ENVIRONMENT") != "BATCH" and not has_launcher
    return tasks if is_task else 1


def _typed_at_a_prompt(environment: Mapping[str, str]) -> bool:
    """`srun --ntasks=8 --pty bash` is a step of eight tasks, and only one of them runs what the user types."""
    task = _number(environment, "SLURM_TASK_PID", default=os.getpid())
    if "SLURM_PTY_PORT" not in environment or task == os.getpid():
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


def _from_srun(environment: Mapping[str, str]) -> Launch:
    tasks = _number(environment, *_TASKS)
    counts, source = _tasks_per_node(environment, tasks)
    node, local_rank = _number(environment, "SLURM_NODEID"), _number(environment, "SLURM_LOCALID")
    if sum(counts) != tasks or tasks <= _number(environment, "SLURM_PROCID", default=0):
        raise _unreadable(f"{source} and SLURM_PROCID do not fit a step of {tasks} tasks.")
    # No two tasks have the same place. So if none fails this check, an assumed spread is the real one.
    if node >= len(counts) or local_rank >= counts[node]:
        raise _unreadable(f"{source} has no place for task {local_rank} of node {node}.")
    # Not SLURM_PROCID, which may go round the nodes: Composer and hybrid sharding need a node's ranks side by side.
    rank, local_size = sum(counts[:node]) + local_rank, counts[node]
    if re.fullmatch(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")):
        # Composer takes the local rank as the GPU's index, so a task that sees only its own GPU counts as a node.
        node, local_rank, local_size = rank, 0, 1
    variables = {
        **dict(zip(_LAUNCHER_VARIABLES, (rank, tasks, local_rank, local_size), strict=True)),
        "NODE_RANK": node,
        "MASTER_ADDR": environment.get("MASTER_ADDR") or (_first_host(environment) if counts[1:] else "127.0.0.1"),
        "MASTER_PORT": environment.get("MASTER_PORT") or _port(environment),
    }
    return Launch({name: str(value) for name, value in variables.items()}, counts)


def _tasks_per_node(environment: Mapping[str, str], tasks: int) -> tuple[tuple[int, ...], str]:
    """And where that is from. With no word from SLURM, they are spread evenly, as srun does by default."""
    if name := _given(environment, *_TASKS_PER_NODE):
        return _expanded(environment[name]), f"{name}={environment[name]}"
    listed = _count_hosts(environment[name]) if (name := _given(environment, *_HOSTS)) else 1
    nodes = max(min(_number(environment, *_NODES, default=listed), tasks), 1)
    counts = tuple(len(range(node, tasks, nodes)) for node in range(nodes))
    return counts, f"{_TASKS_PER_NODE[0]} is not set, and an even spread over {nodes} nodes"


def _port(environment: Mapping[str, str]) -> int:
    """Jobs that share a node, and steps that run side by side, get different ports."""
    job, step = _number(environment, "SLURM_JOB_ID", "SLURM_JOBID"), _number(environment, *_STEP, default=0)
    return _PORTS[(job + 997 * step) % len(_PORTS)]


def _expanded(counts: str) -> tuple[int, ...]:
    """`8(x2),4` is (8, 8, 4)."""
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts)
    return tuple(int(count) for count, times in runs for _ in range(int(times or 1)))


def _first_host(environment: Mapping[str, str]) -> str:
    """That of `rack[3-4]-gpu[07,09],big1` is `rack3-gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", environment[_required(environment, *_HOSTS)]).partition(",")[0]


def _count_hosts(hosts: str) -> int:
    """`rack[3-4]-gpu[07,09],big1` has five."""

    def count(spans: str) -> int:
        return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", spans))

    patterns = re.findall(r"(?:\[.*?\]|[^,])+", hosts)
    return sum(math.prod(map(count, re.findall(r"\[(.*?)\]", pattern))) for pattern in patterns)


def _given(environment: Mapping[str, str], *names: str) -> str | None:
    """The first of these that has a value. A wrapper passes on a variable that is not set as an empty one."""
    return next((name for name in names if environment.get(name)), None)


def _required(environment: Mapping[str, str], *names: str) -> str:
    if not (name := _given(environment, *names)):
        raise _unreadable(f"It needs {' or '.join(names)}.")
    return name


def _number(environment: Mapping[str, str], *names: str, default: int | None = None) -> int:
    if default is not None and not _given(environment, *names):
        return default
    name = _required(environment, *names)
    try:
        return int(environment[name])
    except ValueError:
        raise _unreadable(f"{name}={environment[name]} is not a whole number.") from None


def _unreadable(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "This process can't tell its rank from its environment.",
        cause,
        "Let the variables of srun or the launcher reach it unchanged. A heterogeneous SLURM job needs a launcher. "
        "For a process that is meant to train alone, unset SLURM's variables.",
        id="rank-variables",
    )
