"""What building an extension against torch needs, and what of it is here. The installer imports this too."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from composer_ext.environment.compatibility import series


@dataclass(frozen=True)
class Tools:
    toolkit: str | None = None
    """The CUDA toolkit's folder."""
    nvcc: str | None = None
    """Its release."""
    compiler: bool = True
    glibc: str | None = None
    wheels: str | None = None
    """The `nvidia` folder of torch's CUDA wheels."""
    include_folders: tuple[str, ...] = ()
    absent_headers: tuple[str, ...] = ()

    def wheel(self, name: str) -> str | None:
        """The folder of one of torch's CUDA wheels, with lib/ and include/."""
        return f"{self.wheels}/{name}" if f"{self.wheels}/{name}/include" in self.include_folders else None


_HEADERS = {
    "crt/host_config.h": "Install the whole CUDA toolkit, with its headers.",
    "cudnn.h": "Install cuDNN's headers, then: export CUDNN_PATH=/path/to/cudnn",
    "nccl.h": "Install NCCL's headers, and put their folder on CPATH.",
    "Python.h": "apt-get install python3-dev",
}


def torch_cuda() -> str | None:
    """torch.version.cuda, read as text so that it is known even where torch can't be imported."""
    file = next((folder / "version.py" for folder in _folders("torch")), None)
    text = file.read_text(encoding="utf-8") if file and file.is_file() else ""
    match = re.search(r"^cuda\b.*= *['\"]([0-9.]+)", text, re.MULTILINE)
    return match[1] if match else None


def find_tools(cuda: str | None) -> Tools:
    toolkit, nvcc = _toolkit(cuda)
    wheels = next(iter(_folders("nvidia")), None)
    # conda keeps a toolkit's headers under targets/. The toolkit comes first, as its headers must match its crt/.
    includes = [toolkit / "include", *sorted(toolkit.glob("targets/*/include"))] if toolkit else []
    includes += sorted(wheels.glob("*/include")) if wheels else []
    includes += [Path(root, "include") for name in ("CUDNN_PATH", "CUDNN_HOME") if (root := os.environ.get(name))]
    searched = [*map(str, includes), *os.environ.get("CPATH", "").split(os.pathsep), sysconfig.get_path("include")]
    searched += ["/usr/include", f"/usr/include/{platform.machine()}-linux-gnu", "/usr/local/include"]
    compilers = [os.environ.get("CXX", "").partition(" ")[0], "c++", "g++", "clang++"]
    libc, libc_version = platform.libc_ver()
    return Tools(
        toolkit=str(toolkit) if toolkit else None,
        nvcc=nvcc,
        compiler=any(map(shutil.which, filter(None, compilers))),
        glibc=libc_version if libc == "glibc" else None,
        wheels=str(wheels) if wheels else None,
        include_folders=tuple(map(str, includes)),
        absent_headers=tuple(name for name in _HEADERS if not any(_has(folder, name) for folder in searched if folder)),
    )


def obstacles(tools: Tools, cuda: str | None) -> Iterator[tuple[str, str]]:
    """What would stop a build against a torch for this CUDA, each with its fix."""
    get_toolkit = f"Install or load the CUDA {cuda or '12'} toolkit, then: export CUDA_HOME=/path/to/it"
    if not tools.nvcc:
        yield "There is no CUDA toolkit: nvcc was not found.", get_toolkit
    elif cuda and series(tools.nvcc)[0] != series(cuda)[0]:
        yield f"The toolkit in {tools.toolkit} has nvcc {tools.nvcc}, and torch is built for CUDA {cuda}.", get_toolkit
    if not tools.compiler:
        yield "There is no C++ compiler on PATH.", "apt-get install g++"
    for header in tools.absent_headers:
        if tools.nvcc or not header.startswith("crt/"):
            yield f"The header {header} was not found.", _HEADERS[header]


def _toolkit(cuda: str | None) -> tuple[Path | None, str | None]:
    """The toolkit that the user named or, of those in the usual places, one of torch's CUDA major version."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders = [Path(named).expanduser().absolute()]
    else:
        folders = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
        folders += [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob(f"cuda-{series(cuda)[0]}*"))]
    found = [(folder, nvcc) for folder in dict.fromkeys(folders) if (nvcc := _nvcc_release(folder))]
    # An nvcc on PATH may be only a script that calls the real one.
    found.sort(key=lambda pair: (series(pair[1])[0] != series(cuda)[0], not _has(str(pair[0]), "include/crt")))
    return found[0] if found else (None, None)


def _nvcc_release(toolkit: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"], text=True, timeout=5)
        if match := re.search(r"release ([0-9]+\.[0-9]+)", output):
            return match[1]
    return None


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(root) for root in (spec and spec.submodule_search_locations) or ()]


def _has(folder: str, file: str) -> bool:
    return os.path.exists(Path(folder, file))  # noqa: PTH110, as Path.exists can raise
