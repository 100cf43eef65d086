"""Exporting a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.console import notice
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.run import RunConfig
from composer_ext.train.data.tokenizer import build_tokenizer
from composer_ext.train.export.checkpoint import find_checkpoint, open_checkpoint
from composer_ext.train.export.description import KEY, Description, describe
from composer_ext.train.export.destination import local_folder, require_empty
from composer_ext.train.export.writing import AdapterExport, ModelExport
from composer_ext.train.models.build import build_model
from composer_ext.train.saving.edits import edits_between, recorded_settings, require_same_heads
from composer_ext.train.saving.record import read_record

_WEIGHTS = "state.model.model."


def export_checkpoint(
    source: Path,
    folder: Path,
    config: RunConfig | None = None,
    *,
    precision: str | None = None,
    fp8: bool = False,
    adapter: bool = False,
) -> None:
    """`source` is a checkpoint or a save folder. With `config`, that describes the model, and not the checkpoint."""
    checkpoint = find_checkpoint(source)
    require_empty(folder, "Choose another folder, or delete this one.")
    with open_checkpoint(checkpoint) as tensors:
        weights = {
            key.removeprefix(_WEIGHTS): read
            for key, read in tensors.items()
            if key.startswith(_WEIGHTS) and not key.endswith("_extra_state")
        }
        if not weights:
            raise ComposerExtError(
                f"{checkpoint} has no weights of a language model.",
                "It is not a Composer checkpoint of an MPT or a Hugging Face model.",
                "Give a checkpoint that `composer-ext train` saved.",
                id="checkpoint-unreadable",
            )
        description = _from_yaml(config, checkpoint) if config else _stored(tensors, checkpoint)
        export = AdapterExport(description, precision) if adapter else ModelExport(description, precision, fp8)
        notice(f"Exporting {checkpoint}.")
        with local_folder(folder) as put:
            summary = export.write(weights, put)
    notice(f"Wrote {folder}: {summary}.")


def _stored(tensors: Mapping[str, Reader], checkpoint: Path) -> Description:
    if KEY not in tensors:
        raise ComposerExtError(
            f"{checkpoint} does not say which model and tokenizer it is of.",
            "It was saved by an earlier release, or by another script.",
            "Add --yaml and the YAML that it was trained with, followed by that run's KEY=VALUE overrides.",
            id="export-needs-yaml",
        )
    return Description.unpacked(tensors[KEY]())


def _from_yaml(config: RunConfig, checkpoint: Path) -> Description:
    """Many settings change no shape, so only the checkpoint's record can show that this is the wrong YAML."""
    if record := read_record(checkpoint):
        edits = edits_between(record.settings, recorded_settings(config))
        require_same_heads(edits)
        if changed := [text for key, text in edits.items() if key.startswith("model.")]:
            warn(f"The checkpoint was trained with other settings: {', '.join(changed)}.", id="export-yaml-differs")
    tokenizer = build_tokenizer(config.tokenizer)
    return describe(config, build_model(config.model, meta=True, tokenizer=tokenizer), tokenizer)
