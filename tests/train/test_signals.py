"""A second signal, and the processes that a rank has forked. These children import no torch."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = f"""
import multiprocessing, os, signal, subprocess, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from composer_ext.train import signals as module

def send(number, *processes):
    subprocess.run(["bash", "-c", f"kill -{{int(number)}} {{' '.join(map(str, processes))}}"])

signals = module.StopSignals().__enter__()
signals.defer()
"""


def outcome(code):
    done = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout


@pytest.mark.parametrize("first", ["SIGTERM", "SIGUSR1"])
def test_a_signal_that_the_launcher_passes_on_is_not_a_second_one(first):
    code = f"""
module.SECONDS_OF_ONE_REQUEST = 30
send(signal.{first}, os.getpid()); send(signal.SIGTERM, os.getpid()); time.sleep(0.2); print(signals.received)
"""
    assert outcome(code) == (0, f"{signal.Signals[first]:d}\n")


def test_a_second_signal_ends_a_rank_that_is_stuck_outside_python():
    code = """
module.SECONDS_OF_ONE_REQUEST = 0.05
os.system(f"exec >&- 2>&-; while kill -TERM {os.getpid()}; do sleep 0.2; done")
"""
    assert outcome(code)[0] == 143


def test_a_forked_worker_outlives_a_preemption_until_its_parent_ends_it():
    code = """
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
worker.start()
send(signal.SIGTERM, worker.pid); send(signal.SIGUSR1, worker.pid); worker.join(0.3); print(worker.exitcode)
worker.terminate(); worker.join(); print(worker.exitcode, signals.received)
"""
    assert outcome(code) == (0, "None\n0 0\n")


def test_a_worker_that_ctrl_c_ends_does_not_break_into_the_clean_up():
    code = """
signal.signal(signal.SIGCHLD, lambda *_: 1 / 0)  # torch's handler raises when a loader's worker has ended.
try:
    signal.raise_signal(signal.SIGINT)
finally:
    signal.raise_signal(signal.SIGCHLD)
"""
    assert outcome(code) == (130, "")
