"""The program that tries imports in a child process. It uses only the standard library, as all else is on trial."""

import faulthandler
import importlib
import json
import os
import re
import sys
import time
import traceback
from contextlib import suppress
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


def _exit_when_stuck(seconds: float) -> None:
    """Exit once no import has begun for `seconds`: a slow file system makes progress, and a hang does not."""
    armed = 0.0

    def rearm(event: str, _: object = None) -> None:
        nonlocal armed
        if event == "import" and time.monotonic() - armed > seconds / 20:
            armed = time.monotonic()
            # faulthandler's timer is a C thread, so it fires even when the stuck code holds the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True)

    rearm("import")
    sys.addaudithook(rearm)


def _main(request: dict[str, Any]) -> None:
    sys.path[:] = request["path"]
    _exit_when_stuck(request["patience"])
    for module in request["modules"]:
        try:
            importlib.import_module(module)
            outcome: dict[str, Any] = {"loaded": loaded_libraries()}
            if module == "torch" and request["describe"]:
                faulthandler.dump_traceback_later(4 * request["patience"], exit=True)  # Waking eight GPUs is slow.
                outcome["torch"] = describe_torch(gpus=True)
        except BaseException as error:  # A library may call sys.exit.
            outcome = {"failure": "".join(traceback.format_exception_only(error)).strip()}
        with Path(request["results"]).open("a", encoding="utf-8") as results:
            print(json.dumps(outcome), file=results)
        if "failure" in outcome:
            break
    os._exit(0)  # Tearing torch down takes a second, and a library's thread could block it.


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
