"""Where an export's files go, so that a failed one leaves neither a folder that looks whole nor a damaged old one.

transformers and peft know a folder by its config, so that file arrives last, and an old one leaves first.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from composer.utils import maybe_create_object_store_from_uri, parse_uri

from composer_ext.errors import ComposerExtError, first_line

CONFIGS = ("config.json", "adapter_config.json")
Put = Callable[[str, Callable[[Path], object]], None]
"""Adds a file: takes its name, and a function that writes it to a path."""

_STAGING = ".exporting-"
# transformers would load these of an earlier export along with the new one's files.
_LOADED = re.compile(
    r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?"
    r"|(special_tokens_map|added_tokens|vocab|merges|tokenizer|chat_template)\.\w+|additional_chat_templates"
)


def require_empty(folder: Path, fix: str) -> None:
    """What a killed export left does not count."""
    with _explaining_failure(folder):
        taken = folder.exists() and any(not entry.name.startswith(_STAGING) for entry in folder.iterdir())
    if taken:
        raise ComposerExtError(f"Nothing was exported to {folder}.", "It has files already.", fix, id="export-exists")


def require_writable(location: str) -> None:
    """`location` is a folder, on disk or in an object store."""
    with _explaining_failure(location):
        if store := maybe_create_object_store_from_uri(location):
            with tempfile.NamedTemporaryFile() as empty:
                store.upload_object(f"{parse_uri(location)[2].rstrip('/')}/.writable".lstrip("/"), empty.name)
        else:
            Path(location).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=location).close()


@contextmanager
def local_folder(folder: Path) -> Iterator[Put]:
    """The files replace those of an earlier export, once all are on the disk. Other files in the folder stay.

    They wait in a hidden folder inside it, not beside it, because it may be a mount point.
    """
    names: list[str] = []

    def put(name: str, write: Callable[[Path], object]) -> None:
        path = staging / name
        path.parent.mkdir(exist_ok=True)
        write(path)
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
        names.append(Path(name).parts[0])

    with _explaining_failure(folder), ExitStack() as cleanup:
        if not folder.exists():
            folder.mkdir(parents=True)
            cleanup.callback(_remove_if_empty, folder)
        for left_by_a_kill in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(left_by_a_kill)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
        cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        yield put
        _publish(staging, folder, list(dict.fromkeys(names)))


def _publish(staging: Path, folder: Path, names: list[str]) -> None:
    replaced = Path(tempfile.mkdtemp(prefix="replaced-", dir=staging))
    old = [it.name for it in folder.iterdir() if it.name in (*names, *CONFIGS) or _LOADED.fullmatch(it.name)]
    moves = [(folder / name, replaced / name) for name in sorted(old, key=lambda name: name not in CONFIGS)]
    moves += [(staging / name, folder / name) for name in sorted(names, key=lambda name: name in CONFIGS)]
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if target.exists() and not source.exists():
        target.rename(source)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def store_folder(uri: str, overwrite: bool) -> Iterator[Put]:
    """Each file is uploaded once it is written. A store can't rename, so an earlier export is lost from the start."""
    store, prefix = maybe_create_object_store_from_uri(uri), parse_uri(uri)[2].rstrip("/")
    assert store is not None
    configs: dict[str, Callable[[Path], object]] = {}

    def upload(name: str, write: Callable[[Path], object]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "file"))
            store.upload_object(f"{prefix}/{name}", Path(scratch, "file"))

    def put(name: str, write: Callable[[Path], object]) -> None:
        if name in CONFIGS:
            configs[name] = write
        else:
            upload(name, write)

    with _explaining_failure(uri):
        for name in CONFIGS:
            with suppress(FileNotFoundError):
                if not store.get_object_size(f"{prefix}/{name}"):
                    continue
                if not overwrite:
                    cause, fix = "It has an export already.", "Choose another folder, or set `overwrite: true`."
                    raise ComposerExtError(f"Nothing was exported to {uri}.", cause, fix, id="export-exists")
                upload(name, Path.touch)  # Composer's stores can't delete, and an empty config does not load.
        yield put
        for name, write in configs.items():
            upload(name, write)


@contextmanager
def _explaining_failure(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except ComposerExtError:
        raise
    except Exception as error:  # safetensors and each object store have exceptions of their own.
        raise ComposerExtError(
            f"The export to {folder} failed.",
            first_line(error),
            "Check that this is a folder that you may write to, with room for the model.",
            id="export-failed",
        ) from error
