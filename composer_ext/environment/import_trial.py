"""Imports on trial, as a child process makes them. Only the standard library is trusted here."""

import atexit
import faulthandler
import gc
import importlib
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def describe_torch(*, gpus: bool) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    count = torch.cuda.device_count() if gpus and torch.cuda.is_available() else 0
    cudnn = None
    with suppress(RuntimeError):  # Another cuDNN shadows torch's. A run that needs none is not harmed.
        cudnn = torch.backends.cudnn.version() if gpus else None
    return {
        "cuda": torch.version.cuda,
        "cudnn": cudnn,
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
        "location": str(Path(torch.__file__ or "").parent),
        "devices": [(torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in range(count)],
    }


def loaded_libraries() -> tuple[str, ...]:
    maps = Path("/proc/self/maps")
    text = maps.read_text(errors="replace") if maps.exists() else ""
    return tuple(sorted(set(re.findall(r"/.*/lib(?:cudnn[a-z_]*|cudart)\.so[.0-9]*$", text, re.MULTILINE))))


@contextmanager
def without_collecting() -> Iterator[None]:
    """Imports make millions of lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # triton prints pages of warnings if its objects outlive the interpreter.


@contextmanager
def importing(patience: float) -> Iterator[None]:
    """Exit once no import has begun for `patience` seconds: a slow file system makes progress, and a hang does not."""
    armed = 0.0

    def rearm(event: str, _: object = None) -> None:
        nonlocal armed
        if event == "import" and time.monotonic() - armed > patience / 20:
            armed = time.monotonic()
            # faulthandler's timer is a C thread, so it fires even when the stuck code holds the GIL.
            faulthandler.dump_traceback_later(patience, exit=True)

    rearm("import")
    sys.addaudithook(rearm)
    try:
        with without_collecting():
            yield
    finally:
        armed = math.inf  # An audit hook can't be removed.
        faulthandler.cancel_dump_traceback_later()


def try_imports(modules: Sequence[str], patience: float, describe: bool) -> Iterator[dict[str, Any]]:
    """Import each module in turn, and say what was then loaded."""
    with importing(patience):
        for module in modules:
            importlib.import_module(module)
            outcome: dict[str, Any] = {"loaded": loaded_libraries()}
            if module == "torch" and describe:
                faulthandler.dump_traceback_later(4 * patience, exit=True)  # Waking eight GPUs is slow.
                outcome["torch"] = describe_torch(gpus=True)
            yield outcome
