"""Real launchers on loopback. Each rank imports everything afresh, which is what makes these slow."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from tests.parallel.jobs import Result, gap, settings, train
from tests.ranks import free_port

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
COMPOSER = [sys.executable, "-m", "composer.cli.launcher"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# The train command, with a rank that fails in its second step.
FAILING = """
import os, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook
from composer_ext.cli.main import main

def fail(*_, steps=[]):
    steps.append(1)
    if os.environ["RANK"] == "1" and len(steps) == 2:
        raise RuntimeError("rank one is on fire")

register_optimizer_step_pre_hook(fail)
main(["train", sys.argv[1]])
"""


def launch(*commands):
    """Each launcher's exit status and output. The limit is far below `dist_timeout`, so a rank left waiting fails."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    launchers = [subprocess.Popen(list(map(str, command)), env=environment, **pipes) for command in commands]
    try:
        return [(launcher.communicate(timeout=600)[0], launcher.returncode) for launcher in launchers]
    finally:
        for launcher in launchers:
            if launcher.poll() is None:
                for process in (*psutil.Process(launcher.pid).children(recursive=True), launcher):
                    process.kill()


def write(folder, **keys):
    path = folder / "run.yaml"
    path.write_text(yaml.safe_dump(settings(fsdp_config={}, dist_timeout=3600, **keys)))
    return path


@pytest.mark.parametrize("launcher", ["composer", "torchrun"])
def test_two_launchers_as_two_nodes_train_one_job(tmp_path, launcher):
    common = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    script = [ROOT / "scripts" / "train.py", write(tmp_path, save_folder=str(tmp_path))]
    nodes = {
        "composer": lambda node: [*COMPOSER, "-n", 1, "--world_size", 2, "--node_rank", node, "--base_rank", node],
        "torchrun": lambda node: [*TORCHRUN, "--nproc_per_node", 1, "--nnodes", 2, "--node_rank", node],
    }
    for output, status in launch(*([*nodes[launcher](node), *common, *script] for node in (0, 1))):
        assert status == 0, output
    state = torch.load(tmp_path / "latest-rank0.pt", weights_only=False)["state"]
    assert state["metadata"]["composer_env_info"]["num_nodes"] == 2
    assert gap(Result(state["model"], None, []), train(settings())) < 1e-5


def test_one_ranks_failure_ends_the_job_with_its_message(tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING)
    [(output, status)] = launch([*COMPOSER, "-n", 2, "--master_port", free_port(), script, write(tmp_path)])
    assert status != 0
    assert "rank one is on fire" in output
