"""The train command as srun's task, the sbatch example, and preemption under the real launchers."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from composer_ext.cli.main import main
from tests.parallel.jobs import TEXT, Result, gap, settings, train
from tests.ranks import free_port
from tests.slurm import task_environments

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
SBATCH = ROOT / "scripts" / "train.sbatch"
# With its check off, fp8_ckpt spares each rank the slow check of the environment.
UNCHECKED = {"fp8": {"backend": "none"}}


def write_yaml(folder, **keys):
    path = folder / "run.yaml"
    path.write_text(yaml.safe_dump(settings(fp8_ckpt=UNCHECKED, save_folder=str(folder / "saved"), **keys)))
    return str(path)


def saved_state(folder):
    return torch.load(folder / "saved" / "latest-rank0.pt", weights_only=False)["state"]


def as_task(environment, path):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    main(["train", path])


def test_two_tasks_train_as_one_process_does(tmp_path):
    path, port = write_yaml(tmp_path, fsdp_config={}), {"MASTER_PORT": str(free_port())}
    context = multiprocessing.get_context("forkserver")
    tasks = [
        context.Process(target=as_task, args=(it | port, path)) for it in task_environments([1, 1], "127.0.0.[1,1]")
    ]
    for task in tasks:
        task.start()
    for task in tasks:
        task.join()
    assert [task.exitcode for task in tasks] == [0, 0]
    state = saved_state(tmp_path)
    assert state["metadata"]["world_size"] == 2
    assert gap(Result(state["model"], None, []), train(settings())) < 1e-5


@pytest.mark.parametrize(("tasks", "gpus", "degree"), [([4, 2, 2], "0,1,2,3", 2), ([4, 4], "0", 4)])
def test_hybrid_sharding_needs_its_degree_where_nodes_differ(tmp_path, capsys, tasks, gpus, degree):
    path = write_yaml(tmp_path, fsdp_config={"sharding_strategy": "HYBRID_SHARD"})
    with pytest.raises(SystemExit):
        as_task(task_environments(tasks, "127.0.0.1")[0] | {"CUDA_VISIBLE_DEVICES": gpus}, path)
    assert f"data_parallel_shard_degree={degree}," in capsys.readouterr().err


def stand_ins(folder, srun):
    """An environment in which `srun` runs that script, and `scontrol` writes down its arguments."""
    for name, script in {"srun": srun, "scontrol": f'echo "$@" > "{folder}/scontrol.txt"'}.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{BIN}:{os.environ['PATH']}", "SLURM_JOB_ID": "4242"}


@pytest.mark.parametrize("status", [0, 1, 128 + signal.SIGUSR1, 128 + signal.SIGTERM])
def test_the_example_requeues_only_before_the_time_limit(tmp_path, status):
    # The script gets SIGTERM as well, and must wait for srun all the same.
    environment = stand_ins(tmp_path, f'printf "%s\\n" "$@"; kill -TERM $PPID; exit {status}')
    done = subprocess.run([SBATCH, "my run.yaml", "seed=1"], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert done.stdout.splitlines()[-5:] == ["composer-ext", "train", "my run.yaml", "seed=1", "autoresume=true"]
    requests = [file.read_text() for file in tmp_path.glob("scontrol.txt")]
    assert requests == (["requeue 4242\n"] if status == 138 else [])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["composer", "torchrun", "sbatch"])
def test_a_preemption_of_every_process_saves_the_last_step(tmp_path, launcher):
    keys = {"train_loader": TEXT | {"num_workers": 1}, "log_to_console": True, "max_duration": "100000ba"}
    path, port = write_yaml(tmp_path, **keys), str(free_port())
    command, number = {
        "composer": ([BIN / "composer", "-n", "2", "--master_port", port, "-c", "composer-ext", "train"], "SIGTERM"),
        "torchrun": (
            [BIN / "torchrun", "--nproc-per-node=2", f"--master-port={port}", "--no-python", "composer-ext", "train"],
            "SIGTERM",
        ),
        "sbatch": ([SBATCH], "SIGUSR1"),
    }[launcher]
    environment = stand_ins(tmp_path, f'exec "{sys.executable}" -I "{ROOT}/tests/slurm.py" "$@"')
    environment |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    job = psutil.Popen([*command, path], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    processes = [job]
    try:
        assert any("[batch=2/" in line for line in job.stdout)
        processes += job.children(recursive=True)
        for process in processes[launcher == "sbatch" :]:  # `--signal` spares the batch script.
            process.send_signal(signal.Signals[number])
        output = job.stdout.read()
        status = job.wait()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    last = max(map(int, ["2", *re.findall(r"\[batch=(\d+)/", output)]))
    state = saved_state(tmp_path)
    assert state["timestamp"]["Timestamp"]["batch"] == last, output
    assert gap(Result(state["model"], None, []), train(settings(max_duration=f"{last}ba"))) < 1e-5
    assert status != 0 and f"Stopped by {number}." in output and "SIGKILL" not in output, output
    assert (tmp_path / "scontrol.txt").exists() == (launcher == "sbatch")
