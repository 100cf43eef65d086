"""kill -9 before every single file operation of a save, and again in the recovery from it."""

import itertools
import os
import signal
import sys

import pytest

from composer_ext.train.saving.folder import (
    discard,
    mark_whole,
    publish,
    publish_pending,
    record_path,
    staging_folder,
    sweep,
)

OPERATIONS = {"open", "os.mkdir", "os.rename", "os.symlink", "os.remove", "os.rmdir"}


def killed(operation, function, *args):
    """Run `function` in a child that dies before its n-th file operation. False if it had fewer."""
    if (child := os.fork()) == 0:
        count = itertools.count()
        try:
            sys.addaudithook(
                lambda event, _: (
                    event in OPERATIONS and next(count) == operation and os.kill(os.getpid(), signal.SIGKILL)
                )
            )
            function(*args)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def save(folder, name, batch, sharded):
    staging = staging_folder(folder, batch)
    for file in [staging / name / "0", staging / name / "1"] if sharded else [staging / name]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(batch))
    mark_whole(staging, name, str(batch))
    publish(staging, folder / "latest")


def save_and_rotate(folder, name, sharded):
    save(folder, name, 2, sharded)
    if name != "old":
        discard(folder, folder / "old")


def recover(folder):
    publish_pending(folder, folder / "latest")
    sweep(folder)


def contents(checkpoint):
    return (
        [file.read_text() for file in sorted(checkpoint.iterdir())] if checkpoint.is_dir() else [checkpoint.read_text()]
    )


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", ["new", "old"], ids=["a new name", "the same name"])
def test_every_kill_leaves_a_whole_latest_and_nothing_else(tmp_path, name, sharded):
    files, outcomes = 2 if sharded else 1, []
    for operation in itertools.count():
        folder = tmp_path / str(operation)
        save(folder, "old", 1, sharded)
        if not killed(operation, save_and_rotate, folder, name, sharded):
            break
        killed(operation % 7, recover, folder)
        recover(folder)
        latest = contents(folder / "latest")
        assert latest in (["1"] * files, ["2"] * files)
        # Nothing hidden, nothing partial, and nothing newer than `latest`, which Composer would refuse.
        assert record_path((folder / "latest").resolve()).read_text() == latest[0]
        assert all((folder / record.stem).exists() for record in (folder / ".records").iterdir())
        for entry in set(folder.iterdir()) - {folder / ".records"}:
            assert entry.name in ("old", "new", "latest")
            assert contents(entry) in (["1"] * files, latest)
        outcomes.append(latest[0])
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {"1", "2"}


def test_a_name_may_have_folders(tmp_path):
    save(tmp_path, "ba3/weights.pt", 3, sharded=False)
    assert str((tmp_path / "latest").readlink()) == "ba3/weights.pt"
    assert contents(tmp_path / "latest") == ["3"]
