"""Find out whether libraries can be imported, without risking this process."""

import importlib.util
import os
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from composer_ext.environment import import_trial
from composer_ext.environment.facts import FLASH, TE, Device, Facts, Import, Torch
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.errors import ComposerExtError

TE_MODULE = "transformer_engine"
MODULES = {
    "torch": "torch",
    TE: f"{TE_MODULE}.pytorch",
    FLASH: "flash_attn",
    "triton": "triton",
    "torchao": "torchao.float8",
}
PATIENCE_VARIABLE = "COMPOSER_EXT_IMPORT_TIMEOUT"

# By module and search path, so that the check before Composer's import and the one in the Trainer share a child.
_outcomes: dict[tuple[str, ...], dict[str, Any]] = {}


def is_present(library: str) -> bool:
    name = _top_level(library)
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # An uninstall can leave an empty folder.


def hide(library: str) -> None:
    """Make importing `library` raise ImportError, the only failure that Composer survives."""
    sys.modules[_top_level(library)] = None  # type: ignore[assignment]


def with_imports(facts: Facts, libraries: Collection[str]) -> Facts:
    """`facts`, with the outcome of importing each library. The children run side by side."""
    wanted = [name for name in MODULES if name in libraries and name in facts.present and name not in facts.imports]
    untried = [name for name in wanted if not sys.modules.get(MODULES[name]) and _key(name) not in _outcomes]
    # Extensions load only after torch, so each child starts with it, and torch needs no child of its own.
    chains = [["torch", name] for name in untried if name != "torch"] or ([["torch"]] if untried else [])
    if chains:
        with ThreadPoolExecutor(len(chains)) as pool:
            list(pool.map(_try_in_child, chains, ["torch" in untried and chain is chains[0] for chain in chains]))
    for name in wanted:
        outcome = _from_this_process(name, facts) if sys.modules.get(MODULES[name]) else _outcomes.get(_key(name))
        if outcome is not None:
            facts = _record(facts, name, outcome)
    return facts


def _from_this_process(library: str, facts: Facts) -> dict[str, Any]:
    torch = import_trial.describe_torch(gpus=facts.devices != () or facts.assumed) if library == "torch" else None
    return {"torch": torch, "loaded": import_trial.loaded_libraries() if library == TE else ()}


def _try_in_child(libraries: list[str], describe: bool) -> None:
    """Only the child that is to `describe` torch asks for the GPUs, and speaks for torch."""
    seconds, modules = patience(), [MODULES[name] for name in libraries]
    child = call_in_child(f"{import_trial.__name__}:try_imports", modules, seconds, describe, seconds=20 * seconds)
    for name, outcome in zip(libraries, child.padded(), strict=False):
        if describe or name != "torch":
            _outcomes[_key(name)] = {"failure": outcome.text} if isinstance(outcome, Raised) else outcome
        if isinstance(outcome, Raised):
            break


def _record(facts: Facts, library: str, outcome: dict[str, Any]) -> Facts:
    failure = excerpt(outcome["failure"]).rstrip(".") if "failure" in outcome else None
    if not failure and sys.modules.get(_top_level(library), True) is None:
        failure = f"sys.modules['{_top_level(library)}'] is set to None in this process"
    facts = replace(facts, imports={**facts.imports, library: Import(failure, tuple(outcome.get("loaded", ())))})
    if torch := outcome.get("torch"):
        facts = replace(
            facts, torch=Torch(torch["cuda"], _cudnn(torch["cudnn"]), torch["cxx11_abi"], torch["location"])
        )
        if facts.devices is None:
            devices = tuple(Device(name, (major, minor)) for name, (major, minor) in torch["devices"])
            facts = replace(facts, devices=devices)
    return facts


def _cudnn(number: int | None) -> str | None:
    if not number:
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def patience() -> int:
    text = os.environ.get(PATIENCE_VARIABLE) or "30"
    if not text.isdecimal() or not 0 < int(text) <= 3600:
        raise ComposerExtError(
            f"{PATIENCE_VARIABLE} is `{text}`.",
            "It is a whole number of seconds, from 1 to 3600.",
            f"export {PATIENCE_VARIABLE}=30",
            id="variable-invalid",
        )
    return int(text)


def _key(library: str) -> tuple[str, ...]:
    return (library, *map(str, sys.path))


def _top_level(library: str) -> str:
    return MODULES[library].partition(".")[0]
