"""The program that `isolation.call_in_child` starts. It loads only the standard library before its task does."""

import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name


def _main(scratch: Path) -> None:
    faulthandler.enable()
    path, hidden, seconds, function, arguments = pickle.loads((scratch / "request").read_bytes())
    signal.alarm(seconds)  # Each rank ends itself, since killing the launcher would leave them running.
    sys.path[:] = path
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    from composer_ext.environment.isolation import Raised

    status = 0
    with (scratch / f"{os.environ.get('RANK', '0')}.values").open("wb", buffering=0) as values:
        try:
            result = resolve_name(function)(*pickle.loads(arguments))
            for value in result if isinstance(result, Iterator) else [result]:
                values.write(pickle.dumps(value))
        except BaseException as error:  # A library may call sys.exit.
            values.write(pickle.dumps(Raised.of(error)))
            status = 1  # This makes the launcher end the other ranks.
    os._exit(status)  # Tearing torch down takes a second, and a library's thread could block it.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
