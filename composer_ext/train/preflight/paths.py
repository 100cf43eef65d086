"""What is wrong with a YAML's local paths. Remote ones are not contacted."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from composer_ext.train.config.data import BUILTIN
from composer_ext.train.config.data_values import glob_matches
from composer_ext.train.config.run import RunConfig

# os.path's tests give False where pathlib's raise, as inside a folder that can't be read.
# ruff: noqa: PTH110, PTH112


def path_faults(config: RunConfig) -> dict[str, str]:
    faults = {key: _unreadable(path) for key, path in _data_paths(config) if not _is_matching_glob(path)}
    saves = _filled(config.save_folder, config)
    if saves:
        faults["save_folder"] = _unwritable(saves) or _taken(saves, config)
    resumes = config.autoresume and (not saves or os.path.isdir(saves))
    if (loads := _filled(config.load_path, config)) and not resumes:
        faults["load_path"] = _unreadable(loads)
    return {key: fault for key, fault in faults.items() if fault}


def _data_paths(config: RunConfig) -> Iterator[tuple[str, str]]:
    loaders = {"train_loader": config.train_loader}
    for index, loader in enumerate(config.eval_loaders):
        loaders[f"eval_loader.{index}" if isinstance(config.eval_loader, list) else "eval_loader"] = loader
    for key, loader in loaders.items():
        names = [f".streams.{name}" for name in loader.dataset.streams or ()] or [""]
        for name, source in zip(names, loader.dataset.sources, strict=True):
            if source.remote and "://" not in source.remote and not source.remote.startswith("dbfs:"):
                yield f"{key}.dataset{name}.remote", source.remote
            elif not source.remote and source.local not in (None, BUILTIN):
                yield f"{key}.dataset{name}.local", str(source.local)


def _is_matching_glob(path: str) -> bool:
    path = os.path.expanduser(path)  # noqa: PTH111
    return not os.path.exists(path) and bool(glob_matches(path))


def _filled(path: str | None, config: RunConfig) -> str | None:
    """A local path with its placeholders filled in, or the folder before the first that can't be."""
    if not path or re.match(r"[a-z0-9]+:/", path):
        return None
    run_name = config.run_name or os.environ.get("RUN_NAME") or "{run_name}"
    path = re.sub(r"\{(local_|node_)?rank\}", "0", path.replace("{run_name}", run_name))
    return re.sub(r"[^/]*\{.*", "", path) or "."


def _unreadable(path: str) -> str | None:
    if "://" in path:
        return f"{path} is a URL, which belongs in `remote`."
    path = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    if not os.path.exists(path):
        return f"{path} does not exist."
    return None if os.access(path, os.R_OK) else f"{path} can't be read."


def _unwritable(path: str) -> str | None:
    folder = Path(path).absolute()
    existing = next(parent for parent in (folder, *folder.parents) if os.path.lexists(parent))
    if not os.path.isdir(existing):
        return f"{existing} is not a folder."
    return None if os.access(existing, os.W_OK | os.X_OK) else f"{existing} can't be written."


def _taken(path: str, config: RunConfig) -> str | None:
    starts_afresh = not (config.autoresume or config.load_path or config.save_overwrite or config.save_filename)
    exact = "{" not in str(config.save_folder).replace("{run_name}", config.run_name or "{")
    if starts_afresh and exact and (found := next(Path(path).glob("ep[0-9]*-ba[0-9]*"), None)):
        return f"{found} is there already, and the run neither resumes (autoresume) nor overwrites (save_overwrite)."
    return None
