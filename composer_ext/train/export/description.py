"""All that an export needs besides the weights. Nothing here needs transformers.

In a checkpoint it is one tensor of bytes: a zip of the files, and of `description.json` with the other fields.
Composer never loads what is under `integrations`, so a run resumes with or without it.
"""

import io
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import torch
from torch import Tensor

from composer_ext.core.validation import validate
from composer_ext.errors import ComposerExtError, first_line, warn
from composer_ext.train.config.data import FINETUNING
from composer_ext.train.config.model import HFConfig, MPTConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.data.chat import end_of_answer
from composer_ext.train.data.tokenizer import Tokenizer
from composer_ext.train.export.lora import Adapters, adapters_of
from composer_ext.train.export.tokenizer import save_tokenizer

VERSION = 1
KEY = "state.integrations.composer_ext"
_FIELDS, _GENERATION = "description.json", "generation_config.json"
# A checkpoint can't name a file outside the folder, nor one that holds code or weights.
_FILE_NAME = re.compile(r"(\w+/)?\w[\w.-]*(?<!\.py)(?<!\.bin)(?<!\.safetensors)")


@dataclass(frozen=True)
class Description:
    files: dict[str, bytes]
    """The tokenizer's, generation_config.json and, for a Hugging Face model, config.json."""
    mpt: MPTConfig | None = None
    adapters: Adapters | None = None
    trusted: HFConfig | None = None
    """The YAML's `model`, if that allows its repository's code to run. It is never stored."""

    def packed(self) -> Tensor:
        fields = {
            "version": VERSION,
            "mpt": self.mpt and self.mpt.model_dump(mode="json", exclude_defaults=True),
            "adapters": self.adapters and vars(self.adapters),
        }
        buffer = io.BytesIO()
        with ZipFile(buffer, "w") as archive:
            for name, content in {**self.files, _FIELDS: json.dumps(fields).encode()}.items():
                archive.writestr(ZipInfo(name), content, ZIP_DEFLATED, compresslevel=1)
        return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Description":
        with ZipFile(io.BytesIO(packed.numpy().tobytes())) as archive:
            files = {name: archive.read(name) for name in archive.namelist() if _FILE_NAME.fullmatch(name)}
        fields = json.loads(files.pop(_FIELDS))
        if fields["version"] > VERSION:
            raise ComposerExtError(
                "The checkpoint was saved by a newer composer-ext.",
                f"Its description has version {fields['version']}, and this release reads up to {VERSION}.",
                "Upgrade composer-ext, or give the run's YAML with --yaml.",
                id="newer-format",
            )
        mpt = None if fields["mpt"] is None else validate(MPTConfig, fields["mpt"])
        return cls(files, mpt, fields["adapters"] and Adapters(**fields["adapters"]))


def describe(config: RunConfig, model: Any, tokenizer: Tokenizer) -> Description:
    """`model` is as `build_model` left it, on `meta` or not."""
    settings = config.model
    files = files_from(partial(save_tokenizer, tokenizer))
    files[_GENERATION] = as_json(_generation_settings(config, model, tokenizer))
    if isinstance(settings, MPTConfig):
        return Description(files, mpt=settings)
    files["config.json"] = model.config.to_json_string().encode()
    adapters = adapters_of(config, model) if settings.has_lora else None
    return Description(files, adapters=adapters, trusted=settings if settings.trust_remote_code else None)


def files_from(save: Callable[[Path], object]) -> dict[str, bytes]:
    """What `save` writes into a folder."""
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        return {str(it.relative_to(folder)): it.read_bytes() for it in sorted(Path(folder).rglob("*")) if it.is_file()}


def as_json(content: Mapping[str, Any]) -> bytes:
    """Keys keep their order: of a LoRA's `rank_pattern` and `alpha_pattern`, peft takes the first that matches."""
    return (json.dumps(content, indent=2) + "\n").encode()


def _generation_settings(config: RunConfig, model: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    """A pretrained model's own, which also stop at the tokens that ended each text and answer in training."""
    settings = config.model
    generation: dict[str, Any] = {"bos_token_id": next(iter(tokenizer.opening), None)}
    if isinstance(settings, HFConfig) and settings.pretrained:
        ids = ("bos_token_id", "eos_token_id", "pad_token_id")
        from_config = {key: getattr(model.config.get_text_config(), key, None) for key in ids}
        generation = _saved_generation_settings(settings) or from_config
    for end in (tokenizer.eos_token_id, end_of_answer(tokenizer) if config.train_loader.name == FINETUNING else None):
        own = generation.get("eos_token_id")
        ends = own if isinstance(own, list) else [own]
        if end not in (None, *ends):
            generation["eos_token_id"] = end if own is None else [*ends, end]
    # With `_from_model_config`, transformers may derive these settings from config.json again.
    return {key: value for key, value in generation.items() if value is not None and key != "_from_model_config"}


def _saved_generation_settings(settings: HFConfig) -> dict[str, Any] | None:
    from transformers.utils import cached_file

    from composer_ext.train.models.hf_config import location

    try:
        path = cached_file(location(settings), _GENERATION, token=settings.use_auth_token or None)
        return dict(json.loads(Path(str(path)).read_bytes()))
    except OSError:  # Many models have no such file.
        return None
    except (ValueError, TypeError) as error:
        warn(
            f"The {_GENERATION} of `{settings.pretrained_model_name_or_path}` can't be read, so exports will have "
            f"only the token ids of its config.json. {first_line(error)}",
            id="generation-config-unreadable",
        )
        return None
