"""The names that a run gives its checkpoints, as templates such as `ba{batch}.pt`. Nothing here imports torch."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from string import Formatter

COUNTERS = ("epoch", "batch", "sample", "token", "batch_in_epoch", "sample_in_epoch", "token_in_epoch")
CLOCKS = ("total_wct", "epoch_wct", "batch_wct")
RANKS = ("rank", "local_rank", "node_rank")
SIZES = ("world_size", "local_world_size")
MLFLOW_IDS = ("mlflow_experiment_id", "mlflow_run_id")


def placeholders(template: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(template) if name]


def on_first_rank(template: str, run_name: str) -> str:
    """The template with what never changes in a run filled in. Rank 0 names every checkpoint and link."""
    fixed = {"run_name": run_name, **dict.fromkeys(RANKS, "0")}
    return os.path.normpath(re.sub(r"\{(\w+)\}", lambda found: fixed.get(found[1], found[0]), template.lstrip("/")))


def counters_in(name: str, template: str) -> dict[str, float] | None:
    """The numbers that fill `template` to give `name`, or None if none do."""
    pieces = re.split(rf"\{{({'|'.join((*COUNTERS, *CLOCKS, *SIZES))})\}}", template)
    numbers = [r"([0-9]+\.[0-9]+(?:e-[0-9]+)?)" if key in CLOCKS else "([0-9]+)" for key in pieces[1::2]]
    pattern = "".join(re.escape(text) + number for text, number in zip(pieces[::2], [*numbers, ""], strict=True))
    if not (found := re.fullmatch(pattern, name)):
        return None
    return {key: float(text) for key, text in zip(pieces[1::2], found.groups(), strict=True) if key not in SIZES}


def named_by(folder: Path, template: str) -> Iterator[tuple[Path, dict[str, float]]]:
    """What in `folder` has a name from this template, with the numbers in that name."""
    for path in folder.glob(re.sub(r"(\{\w+\})+", "*", glob.escape(template))):
        if not path.is_symlink() and (counters := counters_in(str(path.relative_to(folder)), template)) is not None:
            yield path, counters
