"""Hugging Face files that are on this machine already."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from composer_ext.train.config.model import HFConfig


def hub_file(name: str, file: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """A file of a Hugging Face model or tokenizer, if it is on this machine. Nothing is downloaded."""
    with suppress(ImportError, OSError, ValueError, RuntimeError):  # The last is for an unknown ~user.
        if (folder := Path(name).expanduser()).is_dir():
            return folder / file
        from huggingface_hub import try_to_load_from_cache

        if isinstance(found := try_to_load_from_cache(name, file, cache, revision), str):
            return Path(found)
    return None


def hf_settings(model: HFConfig) -> dict[str, Any]:
    """The model's config.json with its overrides, or nothing if that can't be read here."""
    with suppress(OSError, ValueError, TypeError):
        if file := hub_file(model.pretrained_model_name_or_path, "config.json"):
            return {**json.loads(file.read_text(encoding="utf-8-sig")), **model.config_overrides}
    return {}
