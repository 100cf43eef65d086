"""The command line, in this process and under the launchers."""

import math
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from composer_ext.cli.main import main
from tests.train.small import SMALL

ROOT = Path(__file__).parents[2]
SCRIPT, BIN = ROOT / "scripts/train.py", Path(sys.executable).parent
# These tests are about a machine with no GPU and no network.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def status_of(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    return caught.value.code


def launch(*command):
    done = subprocess.run(command, env=os.environ | NO_GPU, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "Traceback" not in done.stdout, done.stdout
    return done.returncode, done.stdout


def test_version_and_help(capsys):
    assert status_of("--version") == 0
    assert capsys.readouterr().out == f"composer-ext {version('composer-ext')}\n"
    assert status_of("train", "--help") == 0
    assert "KEY=VALUE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["train"], 2, "Missing argument"),
        (["trian", "quickstart"], 2, "No such command"),
        (["train", "quickstart", "--seed=1"], 2, "No such option"),
        (["train", "[bold]nowhere.yaml"], 2, "no YAML file at [bold]nowhere.yaml"),
        (["train", "quickstart", "seed"], 2, "not an override"),
        (["train", "quickstart", "sead=1"], 1, "sead: Unknown key. Did you mean `seed`?"),
        (["train", "quickstart", *SMALL, "variables.data_local=nowhere.txt"], 1, "nowhere.txt"),
        (["train", "quickstart", *SMALL, "icl_seq_len=1"], 0, "Warning: icl_seq_len has no effect"),
    ],
)
def test_exit_statuses(arguments, status, text, capsys):
    assert status_of(*arguments) == status
    assert text in capsys.readouterr().err


def test_with_no_gpu_mpt_3b_stops_through_the_launcher_and_gives_a_command():
    status, output = launch(BIN / "composer", "-n", "2", SCRIPT, ROOT / "yamls/mpt-3b.yaml")
    assert status == 1
    assert "needs a GPU" in output and "composer-ext train quickstart" in output
    assert "built-in corpus" not in output


@pytest.mark.slow
def test_the_quick_start_learns_in_fp8_on_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    status, output = launch(BIN / "composer", SCRIPT, ROOT / "yamls/quickstart.yaml")
    losses = [float(loss) for loss in re.findall(r"  loss (\S+)", output)]
    assert status == 0
    assert re.search(r"Backend +│ emulated", output) and re.search(r"checkpointed +│ 2 of 2", output)
    assert losses[0] == pytest.approx(math.log(256), abs=0.1)
    assert losses[-1] < 3


@pytest.mark.slow
def test_ctrl_c_ends_every_rank_and_worker_cleanly():
    command = [BIN / "composer", "-n", "2", "-c", BIN / "composer-ext", "train", "quickstart", *SMALL]
    command += ["max_duration=1000000ba", "train_loader.num_workers=1", "fsdp_config={}"]
    job = psutil.Popen(
        command,
        env=os.environ | NO_GPU,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A test runner in the background has Ctrl-C ignored, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert any("  loss " in line for line in job.stdout)
        descendants = job.children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
        output, _ = job.communicate(timeout=120)
    except BaseException:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    _, alive = psutil.wait_procs(descendants, timeout=10)
    assert len(descendants) >= 4
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert job.returncode == 130
    assert "Stopped by Ctrl-C." in output
    # The launcher prints one traceback of its own on Ctrl-C.
    assert output.count("Traceback") == output.count("in _monitor_processes") <= 1, output
    assert "SIGKILL" not in output
