"""`composer-ext export`."""

from enum import StrEnum
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

from composer_ext.cli.arguments import Overrides
from composer_ext.errors import UsageError, missing_extra


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A full or sharded checkpoint, or a save folder for its newest.")
    ],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    overrides: Overrides = None,
    yaml: Annotated[
        str | None,
        typer.Option("--yaml", metavar="YAML", help="The run's YAML, for a checkpoint that an earlier release saved."),
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="What weights are stored in: float32, or with --fp8 bfloat16, by default.")
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Store the blocks' matrices in block-scaled FP8.")] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA adapters alone, and not merged.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder.

    It needs no GPU, holds one shard of the weights at a time, and runs no code from the checkpoint.
    """
    if overrides and not yaml:
        cause = "Overrides change a YAML, and none is given."
        raise UsageError(f"`{overrides[0]}` has no effect.", cause, "Remove it, or add --yaml.", id="export-usage")
    if fp8 and adapter:
        cause = "Only a whole model is stored in FP8."
        raise UsageError("--fp8 does not go with --adapter.", cause, "Leave out one of the two.", id="export-usage")
    source, target = _local_path(checkpoint), _local_path(folder)
    if not find_spec("transformers"):
        raise missing_extra("Export", "transformers", "hf")

    from composer_ext.train.config.load import load_config

    config = load_config(yaml, overrides or []) if yaml else None

    # Only now: importing Composer is slow.
    from composer_ext.train.export.from_checkpoint import export_checkpoint

    export_checkpoint(source, target, config, precision=precision and precision.value, fp8=fp8, adapter=adapter)


def _local_path(text: str) -> Path:
    if not text or "://" in text:
        fix = "Give a path on this machine. During a run, `hf_checkpointer` can export to an object store."
        raise UsageError(f"Export can't use `{text}`.", "It reads and writes local files.", fix, id="export-usage")
    return Path(expanduser(text))  # noqa: PTH111  Path.expanduser raises on an unknown user.
