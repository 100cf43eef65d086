"""Published figures for the GPUs that `--gpu` can name."""

import re
from dataclasses import dataclass

from composer_ext.environment.compatibility import data, series
from composer_ext.errors import ComposerExtError, did_you_mean

# The total capacity that torch reports, which is neither the size as sold nor nvidia-smi's. It varies with the driver
# by about 0.1 GiB. Each figure is the lowest that we found in public logs from Linux, rounded down.
_GIB_SEEN_BY_TORCH = {
    "a100": 79.1,
    "l4": 22.0,
    "l40s": 44.3,
    "rtx4090": 23.5,
    "h100": 79.1,
    "h100-pcie": 79.1,
    "h200": 139.7,
    "b200": 178.3,
}


@dataclass(frozen=True)
class GPU:
    name: str
    title: str
    capability: tuple[int, int]
    gb_as_sold: int
    memory_bytes: int
    """What torch sees."""
    bf16_tflops: float
    fp8_tflops: float | None
    bandwidth_gbs: float


def known_gpus() -> dict[str, GPU]:
    return {
        name: GPU(
            name,
            row["title"],
            series(row["capability"]),
            row["memory"],
            int(_GIB_SEEN_BY_TORCH[name] * 2**30),
            row["bf16"],
            row.get("fp8"),
            row["bandwidth"],
        )
        for name, row in data()["gpus"].items()
    }


def find_gpu(name: str) -> GPU:
    """The GPU that a user named, such as `h100` or `H100-SXM`."""
    gpu = match_gpu(name)
    # "a100-40gb" must not pass for the 80 GB card.
    if gpu is None or any(word.endswith("gb") and word != f"{gpu.gb_as_sold}gb" for word in _words(name)):
        raise ComposerExtError(
            f"There are no figures for the GPU `{name}`.",
            f"The known GPUs are {', '.join(known_gpus())}.",
            f"Name the closest of these. {did_you_mean(name.lower(), known_gpus())}",
            id="gpu-unknown",
        )
    return gpu


def match_gpu(device_name: str) -> GPU | None:
    """The entry for a name as the driver gives it, such as `NVIDIA H100 80GB HBM3`."""
    words = set(_words(device_name))
    matches = [gpu for name, gpu in known_gpus().items() if set(_words(name)) <= words]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower().replace("rtx", "rtx "))
