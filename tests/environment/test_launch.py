"""Ranks from SLURM's variables, and jobs that would fall apart."""

import os
import subprocess

import pytest

from composer_ext.environment.launch import find_launch
from tests.expect import raises, warns
from tests.slurm import task_environments

PLACES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
FIRST_OF_16 = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
BATCH_SHELL = FIRST_OF_16 | {"ENVIRONMENT": "BATCH"}


def places(environments):
    return [tuple(int(find_launch(it).variables[name]) for name in PLACES) for it in environments]


def launched(rank, world_size, local_size):
    return dict(zip(PLACES, map(str, (rank, world_size, rank % local_size, local_size)), strict=False))


def task(layout, number=0):
    return task_environments(layout, "a,b")[number]


def test_uneven_nodes_have_their_ranks_side_by_side_however_srun_deals_out_the_tasks():
    tasks = task_environments([2, 2, 1], "n[1-3]")
    assert tasks[0]["SLURM_STEP_TASKS_PER_NODE"] == "2(x2),1"
    expected = [(0, 5, 0, 2, 0), (1, 5, 1, 2, 0), (2, 5, 0, 2, 1), (3, 5, 1, 2, 1), (4, 5, 0, 1, 2)]
    assert places(tasks) == expected
    assert places(it | {"SLURM_PROCID": cyclic} for it, cyclic in zip(tasks, "03142", strict=True)) == expected


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[007-009,012],big1", "gpu007"),
        ("rack[3,5]-gpu[10-11]", "rack3-gpu10"),
        ("big.example,gpu[1-3]", "big.example"),
        ("n[4,2]-ib", "n4-ib"),
    ],
)
def test_all_tasks_meet_on_the_steps_first_node(hosts, first):
    launches = [find_launch(it).variables for it in task_environments([2, 2], hosts)]
    [(address, port)] = {(it["MASTER_ADDR"], int(it["MASTER_PORT"])) for it in launches}
    assert address == first and 1024 < port < 32768


def test_jobs_and_steps_on_one_node_use_different_ports():
    others = [{}, {"SLURM_JOB_ID": "4243"}, {"SLURM_STEP_ID": "1"}]
    assert len({find_launch(task([2]) | other).variables["MASTER_PORT"] for other in others}) == 3


def test_the_users_address_and_port_are_kept_and_a_stale_world_size_is_not():
    given = {"MASTER_ADDR": "10.0.0.7", "MASTER_PORT": "1234"}
    variables = find_launch(task([1, 1]) | given | {"WORLD_SIZE": "16", "RANK": "0"}).variables
    assert variables.items() >= (given | {"WORLD_SIZE": "2"}).items()


def test_a_task_that_sees_one_gpu_uses_its_first():
    tasks = task_environments([2, 2], "n[1-2]")
    assert places(it | {"CUDA_VISIBLE_DEVICES": "0"} for it in tasks) == [(rank, 4, 0, 1, rank) for rank in range(4)]
    assert places([tasks[3] | {"CUDA_VISIBLE_DEVICES": "0,1"}]) == [(3, 4, 1, 2, 1)]


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, id="no SLURM"),
        pytest.param(FIRST_OF_16 | launched(3, 8, 8), id="a launcher in a container"),
        pytest.param(task([1]) | {"SLURM_NTASKS": "16"}, id="one task of a larger job"),
        pytest.param(BATCH_SHELL | launched(3, 8, 8), id="a launcher in sbatch's shell"),
        pytest.param(task([1]) | launched(3, 8, 8), id="a launcher as the only task"),
        pytest.param(task([1, 1], 1) | launched(9, 16, 8), id="a launcher on each node"),
        pytest.param(task([1, 1]) | launched(1, 9, 8), id="launchers on uneven nodes"),
        pytest.param(task([4], 2) | launched(2, 4, 4), id="the user's wrapper"),
        pytest.param({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2"} | launched(2, 4, 4), id="mpi wrapper"),
        pytest.param({"OMPI_COMM_WORLD_SIZE": "2"} | launched(9, 16, 8), id="launchers under mpirun"),
    ],
)
def test_these_are_left_as_they_are(environment):
    assert find_launch(environment).variables == {}


@pytest.mark.parametrize(
    "environment",
    [BATCH_SHELL, task([16]) | {"SLURM_STEP_ID": "4294967290"}, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16"}],
    ids=["sbatch", "salloc on a node", "salloc on the login node"],
)
def test_a_jobs_own_shell_is_one_process_and_says_so(environment):
    with warns("tasks-idle", naming="16 tasks"):
        assert find_launch(environment).variables == {}


def passed_on(layout, hosts, list_name="SLURM_JOB_NODELIST"):
    """The few variables that a container's wrapper lets through."""
    kept = ("SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
    job = {"SLURM_NTASKS": str(sum(layout)), list_name: hosts}
    return [job | {name: it[name] for name in kept} for it in task_environments(layout, hosts)]


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "0"}, {"SLURM_STEPID": "0"}, {"SLURM_STEP_ID": ""}], ids=str)
@pytest.mark.parametrize("list_name", ["SLURM_JOB_NODELIST", "SLURM_NODELIST"])
def test_the_most_common_variables_give_the_same_ranks_as_all_of_them(step, list_name):
    for layout, hosts in [([2], "a"), ([2, 2, 1], "n[08-10]"), ([2] * 7, "rack[3-4]-gpu[7,9-10],big1")]:
        expected = list(map(find_launch, task_environments(layout, hosts)))
        assert [find_launch(it | step) for it in passed_on(layout, hosts, list_name)] == expected


@pytest.mark.parametrize(
    ("environment", "naming"),
    [
        ({"SLURM_PROCID": "1"}, "SLURM_NTASKS"),
        (passed_on([2], "a")[1] | {"SLURM_NTASKS": "1"}, "SLURM_PROCID"),
        (passed_on([1, 3], "a,b")[3], "SLURM_STEP_TASKS_PER_NODE"),
        (passed_on([1, 1], "")[1], "SLURM_STEP_TASKS_PER_NODE"),
        (BATCH_SHELL | {"SLURM_PROCID": "3"}, "SLURM_NODEID"),
    ],
)
def test_a_later_task_that_cannot_join_is_refused(environment, naming):
    with raises("rank-variables", naming):
        find_launch(environment)


def test_a_command_typed_into_sruns_shell_is_no_task_and_one_in_a_script_is():
    def under(*command):
        with subprocess.Popen(command, stdin=subprocess.PIPE) as shell:
            return find_launch(task([8]) | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}).variables

    with warns("tasks-idle"):
        assert not under("bash", "--norc")
    assert under("bash", "-c", "read; true")
    assert find_launch(task([8]) | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}).variables


def test_sruns_own_mpi_variables_are_not_mpirun():
    assert places([task([2], 1) | {"PMI_SIZE": "2", "PMI_RANK": "1"}]) == [(1, 2, 1, 2, 0)]


@pytest.mark.parametrize(
    ("environment", "starter"),
    [
        (task([1, 1]) | launched(0, 8, 8), "srun started 2"),
        (task([2]) | launched(0, 1, 1), "srun started 2"),
        (task([8]) | launched(1, 8, 8), "srun started 8"),
        (task([8, 8]) | launched(1, 16, 8), "srun started 16"),
        (passed_on([1, 1], "a,b")[1] | launched(0, 8, 8), "srun started 2"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "mpirun started 4"),
        (task([1, 1]) | {"PMI_SIZE": "16"}, "mpirun started 16"),
        ({"PMI_SIZE": "2", "PMI_RANK": "0"} | launched(0, 8, 8), "mpirun started 2"),
    ],
)
def test_unconnected_copies_are_refused(environment, starter):
    with raises("unconnected-ranks", naming=starter):
        find_launch(environment)


@pytest.mark.parametrize(
    "wrong", [{"SLURM_STEP_TASKS_PER_NODE": "3"}, {"SLURM_STEP_NODELIST": ""}, {"SLURM_LOCALID": "x"}], ids=str
)
def test_variables_that_make_no_sense_are_named(wrong):
    with raises("rank-variables", naming=next(iter(wrong))):
        find_launch(task([2, 2]) | wrong)
