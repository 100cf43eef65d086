"""A run's tokenizer, as the files that transformers loads."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from composer_ext.errors import warn
from composer_ext.train.data.tokenizer import SAMPLE_TEXT, HuggingFaceTokenizer, Tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    if tokenizer.pretrained is not None:
        tokenizer.pretrained.save_pretrained(folder)
        return
    backend = tokenizer.backend if isinstance(tokenizer, HuggingFaceTokenizer) else _one_token_a_byte()
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": None if tokenizer.eos_token_id is None else backend.id_to_token(tokenizer.eos_token_id),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def warn_if_loaded_otherwise(files: Mapping[str, bytes], config: Any) -> None:
    """For some architectures, transformers 5 builds the family's own tokenizer, whatever class the files name."""
    from transformers import AutoTokenizer

    if "tokenizer.json" not in files:
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            if "/" not in name:  # The folders hold chat templates.
                Path(folder, name).write_bytes(content)
        try:
            loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except (ValueError, OSError):  # It needs its repository's code, and loading the export will say so.
            return
    trained = HuggingFaceTokenizer("", tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]), None)
    if loaded.encode(SAMPLE_TEXT, add_special_tokens=False) != trained.encode([SAMPLE_TEXT])[0].tolist():
        warn(
            f"For a {config.model_type} model, AutoTokenizer builds a {type(loaded).__name__}, which splits text "
            "otherwise than the tokenizer that this one was trained with. Load the export's tokenizer with "
            "`PreTrainedTokenizerFast.from_pretrained(FOLDER)`.",
            id="tokenizer-rebuilt",
        )


def _one_token_a_byte() -> tokenizers.Tokenizer:
    """A byte-level BPE with no merges. It writes a visible byte as itself, and the others as U+0100 and on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = (character for character in alphabet if ord(character) > 255)
    tokens = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    tokens[0] = "\0"  # The end of a document. Its substitute, as a special token, would match a letter in the text.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: byte for byte, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["\0"])
    return backend
