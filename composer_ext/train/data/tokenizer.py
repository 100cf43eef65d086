"""Tokenizers: one token a byte, or Hugging Face's."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from composer_ext.errors import ComposerExtError, missing_extra, warn
from composer_ext.train.config.data import BYTES, TokenizerConfig

_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only")


class Tokenizer(Protocol):
    name: str
    vocab_size: int
    eos_token_id: int | None
    opening: list[int]
    """What the tokenizer puts before each document, such as Llama's <s>."""
    closing: list[int]
    """What it puts after each."""
    identity: str
    """Differs between tokenizers that could give different ids."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, without `opening` and `closing`."""
        ...


class ByteTokenizer:
    """UTF-8 bytes. NUL, which text does not contain, ends a document."""

    def __init__(self) -> None:
        self.name = self.identity = BYTES
        self.vocab_size = 256
        self.eos_token_id: int | None = 0
        self.opening: list[int] = []
        self.closing: list[int] = []

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class HuggingFaceTokenizer:
    def __init__(self, name: str, backend: tokenizers.Tokenizer, eos_token_id: int | None) -> None:
        # A saved tokenizer may truncate, which would drop most of a long document.
        backend.no_truncation()
        backend.no_padding()
        self.name, self._backend, self.eos_token_id = name, backend, eos_token_id
        self.vocab_size = max(*backend.get_vocab().values(), eos_token_id or 0) + 1
        self.identity = hashlib.sha256(f"{eos_token_id} {backend.to_str()}".encode()).hexdigest()
        sample = backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self.opening: list[int] = sample.ids[: own[0]] if own else []
        self.closing: list[int] = sample.ids[own[-1] + 1 :] if own else []

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.name == BYTES:
        return ByteTokenizer()
    # Samples are cut to max_seq_len, so the tokenizer's own limit has no part to play.
    keywords = {key: value for key, value in config.kwargs.items() if key != "model_max_length"}
    if keywords.pop("trust_remote_code", False):
        warn(
            "tokenizer.kwargs.trust_remote_code is not honoured: a YAML never runs code here.", id="remote-code-unused"
        )
    folder = Path(config.name).expanduser()
    try:
        location = str(folder) if folder.is_dir() else config.name
        backend, eos_token_id = _from_files(location, keywords) or _from_transformers(location, keywords)
        if eos_token_id is not None and not (type(eos_token_id) is int and 0 <= eos_token_id < 2**32):
            raise ValueError(f"Its end-of-text id, {eos_token_id!r}, is not a token id.")
        return HuggingFaceTokenizer(config.name, backend, eos_token_id)
    except ComposerExtError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise ComposerExtError(
            f"The tokenizer `{config.name}` could not be loaded.",
            str(error).strip(),
            "Check tokenizer.name: a Hugging Face name, or a folder with tokenizer.json. "
            "`tokenizer.name=bytes` needs no download.",
            id="tokenizer-load",
        ) from None


def _from_files(location: str, keywords: dict[str, Any]) -> tuple[tokenizers.Tokenizer, int | None] | None:
    """The quick way, without transformers. None when the files and keywords do not say enough."""
    if keywords.keys() - {"eos_token", *_HUB_KEYWORDS} or not (path := _file(location, "tokenizer.json", keywords)):
        return None
    backend = tokenizers.Tokenizer.from_file(str(path))

    def setting(file: str, key: str) -> Any:
        found = _file(location, file, keywords)
        return json.loads(found.read_text(encoding="utf-8-sig")).get(key) if found else None

    eos = (
        keywords.get("eos_token")
        or setting("tokenizer_config.json", "eos_token")
        or setting("special_tokens_map.json", "eos_token")
    )
    if eos is None:
        eos_token_id = setting("config.json", "eos_token_id")
        return backend, eos_token_id[0] if isinstance(eos_token_id, list) else eos_token_id
    eos_token_id = backend.token_to_id(eos["content"] if isinstance(eos, dict) else eos)
    return None if eos_token_id is None else (backend, eos_token_id)


def _file(location: str, name: str, keywords: dict[str, Any]) -> Path | None:
    if Path(location).is_dir():
        return Path(location, name) if Path(location, name).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(location, name, **{key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}))
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError) and name == "tokenizer.json":
            raise  # The hub is out of reach, and transformers would do no better.
        return None


def _from_transformers(location: str, keywords: dict[str, Any]) -> tuple[tokenizers.Tokenizer, int | None]:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise missing_extra("A tokenizer with keywords, or without tokenizer.json,", "transformers", "hf") from None
    loaded = AutoTokenizer.from_pretrained(location, **keywords, trust_remote_code=False)
    if not loaded.is_fast:
        raise ValueError("It has no fast form, and only those are supported.")
    return loaded.backend_tokenizer, loaded.eos_token_id
