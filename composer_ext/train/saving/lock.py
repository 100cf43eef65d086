"""One live run in a save folder.

Shared file systems differ on `flock`: some refuse it, some honour it within one node only, and some keep a dead node's
lock for ever. So the holder keeps rewriting a file, and a newcomer watches whether it changes. No clocks are compared.
"""

import itertools
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from composer_ext.console import notice
from composer_ext.errors import ComposerExtError

BEAT_SECONDS = 1.0
SECONDS_UNTIL_DEAD = 60.0


class FolderLock:
    def __init__(self, folder: Path, run_name: str) -> None:
        """Takes the lock, or raises if a live run has it."""
        self._path = folder.absolute() / ".lock"
        self._holder = {"run_name": run_name, **_this_process(), "token": uuid.uuid4().hex}
        folder.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                break
            except FileExistsError:
                self._remove_if_dead()
        self._last_beat, self._longest_pause = time.monotonic(), 0.0
        self._write(0)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="save-folder-lock", daemon=True)
        self._heart.start()

    def require_held(self) -> None:
        """A run that was suspended looks dead, and must not write beside the one that has taken its place."""
        holder = self._read()
        if holder and holder.get("token") != self._holder["token"]:
            raise self._in_use(holder, "It took the folder while this run gave no sign of life.")
        pause = max(self._longest_pause, time.monotonic() - self._last_beat)
        if pause > SECONDS_UNTIL_DEAD and not self._path.exists():
            raise ComposerExtError(
                f"Another run has used {self._path.parent} in the meantime.",
                f"This run gave no sign of life for {pause:.0f} s, and its lock is gone.",
                "Start it again with `autoresume: true`, to go on from the newest checkpoint.",
                id="save-folder-in-use",
            )

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._heart.join()
        with suppress(OSError):  # Whatever is left is a dead run's lock.
            os.close(self._descriptor)
            if self._read().get("token") == self._holder["token"]:
                self._path.unlink()

    def _remove_if_dead(self) -> None:
        first = self._read()
        deadline = time.monotonic() + (0 if _has_ended(first) else SECONDS_UNTIL_DEAD)
        for look in itertools.count():
            if time.monotonic() >= deadline:
                self._path.unlink(missing_ok=True)
                return
            if look == 12:
                notice(f"Waiting up to {SECONDS_UNTIL_DEAD:.0f} s to be sure that the run with {self._path} is dead.")
            time.sleep(BEAT_SECONDS / 4)
            if not self._path.exists():
                return
            if (now := self._read()) and now != first:
                raise self._in_use(now, "It is still running.")

    def _beat(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(BEAT_SECONDS):
                return
            with suppress(OSError):  # If the disk stays away, the next save says so.
                self._write(beat)

    def _write(self, beat: int) -> None:
        now = time.monotonic()
        self._longest_pause, self._last_beat = max(self._longest_pause, now - self._last_beat), now
        # In place, so that a full disk does not stop it. The text never gets shorter.
        os.pwrite(self._descriptor, json.dumps({**self._holder, "beat": beat}).encode(), 0)
        os.close(os.dup(self._descriptor))  # NFS sends a file to its server at every close.

    def _read(self) -> dict[str, Any]:
        """Empty if the file is gone or half written."""
        try:
            return json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _in_use(self, holder: dict[str, Any], state: str) -> ComposerExtError:
        return ComposerExtError(
            f"Another run is saving to {self._path.parent}.",
            f"It is `{holder.get('run_name')}`, process {holder.get('pid')} on {holder.get('host')}. {state}",
            "Choose another `save_folder`, or end that run first.",
            id="save-folder-in-use",
        )


def _this_process() -> dict[str, Any]:
    # Containers may share a host's name, and not its process ids.
    return {"host": socket.gethostname(), "namespace": Path("/proc/self/ns/pid").resolve().name, "pid": os.getpid()}


def _has_ended(holder: dict[str, Any]) -> bool:
    """Whether the holder is known to be gone, with no need to wait. So is an earlier Trainer of this process."""
    here = _this_process()
    if any(holder.get(key) != here[key] for key in ("host", "namespace")):
        return False
    try:
        return holder["pid"] == here["pid"] or psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
