"""A live run keeps others out of its folder, and a dead one keeps nobody out."""

import json
import os
import signal
import time
from contextlib import contextmanager

import pytest
from composer import Callback

from composer_ext.train.saving import lock
from composer_ext.train.saving.lock import FolderLock
from tests.expect import raises
from tests.parallel.jobs import settings, train


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)


@contextmanager
def held_by_a_process(folder, host=None):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if host:
                lock.socket.gethostname = lambda: host
            FolderLock(folder, "first")
            os.write(writer, b"x")
            time.sleep(100)
        finally:
            os._exit(0)
    try:
        os.close(writer)
        assert os.read(reader, 1)
        yield child
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.parametrize("host", [None, "another-node"])
def test_a_second_live_run_is_refused(tmp_path, host):
    with held_by_a_process(tmp_path, host) as child:
        with raises("save-folder-in-use", naming=str(child)):
            train(settings(save_folder=str(tmp_path)))
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_a_killed_run_on_this_node_is_not_waited_for(tmp_path, monkeypatch):
    with held_by_a_process(tmp_path):
        pass
    monkeypatch.delattr(lock, "SECONDS_UNTIL_DEAD")
    FolderLock(tmp_path, "second").release()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("half_written", [False, True])
def test_a_killed_run_on_another_node_is_outwaited(tmp_path, monkeypatch, half_written):
    with held_by_a_process(tmp_path, "another-node"):
        pass
    if half_written:
        (tmp_path / ".lock").write_text("")
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.1)
    second = FolderLock(tmp_path, "second")
    assert json.loads((tmp_path / ".lock").read_text())["run_name"] == "second"
    second.release()


def test_a_run_that_was_taken_for_dead_saves_nothing_more(tmp_path):
    class Replaced(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 2:
                self.successor = FolderLock(tmp_path, "second")

    replaced = Replaced()
    with raises("save-folder-in-use", naming="second"):
        train(settings(save_folder=str(tmp_path), save_interval="1ba"), [replaced])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".lock",
        ".records",
        "ep0-ba1-rank0.pt",
        "latest-rank0.pt",
    ]
    replaced.successor.release()


def test_a_run_that_wakes_after_its_successor_has_finished_saves_nothing_more(tmp_path, monkeypatch):
    first = FolderLock(tmp_path, "first")
    FolderLock(tmp_path, "second").release()
    first.require_held()  # With no pause, someone has only deleted the file.
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0)
    with raises("save-folder-in-use"):
        first.require_held()
    first.release()


def test_a_run_that_fails_to_start_lets_go(tmp_path):
    with raises("parameter-pattern-unmatched"):
        train(settings(save_folder=str(tmp_path), optimizer={"name": "adam_mini", "disable_grad": "nothing"}))
    assert not list(tmp_path.iterdir())
