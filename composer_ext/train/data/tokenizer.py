"""Tokenizers: one token a byte, or Hugging Face's."""

import hashlib
import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from composer_ext.errors import ComposerExtError, first_line, missing_extra, warn
from composer_ext.train.config.data import BYTES, TokenizerConfig

_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only")
# Keywords that leave tokenizer.json as it is. Samples are cut to max_seq_len, whatever the tokenizer's own limit.
_PLAIN_KEYWORDS = {"eos_token", "model_max_length", *_HUB_KEYWORDS}
SAMPLE_TEXT = "It's  2048 × 3.14159 in ÉTÉ,\n\n\tisn't it? 東京 x_y(z)"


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
    pretrained: Any
    """transformers' own tokenizer, with its chat template. None for `bytes`, and without transformers."""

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
        self.pretrained: Any = None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class HuggingFaceTokenizer:
    def __init__(
        self, name: str, backend: tokenizers.Tokenizer, eos_token_id: int | None, pretrained: Any = None
    ) -> None:
        self.name, self.backend, self.eos_token_id, self.pretrained = name, backend, eos_token_id, pretrained
        self._splits_special_tokens = bool(getattr(pretrained, "split_special_tokens", False))
        self._reset()
        self.vocab_size = max(*backend.get_vocab().values(), eos_token_id or 0) + 1
        unsaved = " split" if self._splits_special_tokens else ""
        self.identity = hashlib.sha256(f"{eos_token_id} {backend.to_str()}{unsaved}".encode()).hexdigest()
        sample = backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self.opening: list[int] = sample.ids[: own[0]] if own else []
        self.closing: list[int] = sample.ids[own[-1] + 1 :] if own else []

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        self._reset()
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def gives_the_ids_of(self, other: "HuggingFaceTokenizer") -> bool:
        return self.identity == other.identity or self._rules() == other._rules()

    def _rules(self) -> list[Any]:
        """All that decides the ids, less the settings that are off, which can be written in several ways."""
        saved = json.loads(self.backend.to_str())
        model = {key: value for key, value in saved["model"].items() if value}
        steps = [saved["added_tokens"], saved["normalizer"], saved["pre_tokenizer"]]
        return [model, steps, self.opening, self.closing, self.eos_token_id, self._splits_special_tokens]

    def _reset(self) -> None:
        # A saved tokenizer may truncate, which would drop most of a document. Each call of `pretrained` sets these too.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = self._splits_special_tokens


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.name == BYTES:
        return ByteTokenizer()
    keywords = dict(config.kwargs)
    if keywords.pop("trust_remote_code", False):
        warn(
            "tokenizer.kwargs.trust_remote_code is not honoured: a YAML never runs code here.", id="remote-code-unused"
        )
    try:
        files = _Files(config.name, keywords)
        plain = files.tokenizer()
        if find_spec("transformers") is None:
            if plain is None or files.settings_change(plain):
                raise missing_extra("A tokenizer that its tokenizer.json does not fully describe", "transformers", "hf")
            return plain
        tokenizer = files.through_transformers()
        if plain and tokenizer.gives_the_ids_of(plain):
            # transformers rewrites parts that decide no id. This keeps a token cache valid with and without it.
            tokenizer.identity = plain.identity
        elif plain and not np.array_equal(tokenizer.encode([SAMPLE_TEXT])[0], plain.encode([SAMPLE_TEXT])[0]):
            warn(
                f"transformers' {type(tokenizer.pretrained).__name__} splits text otherwise than the tokenizer.json of "
                f"`{config.name}`. The run follows transformers. To follow the file, use a copy whose "
                'tokenizer_config.json has "tokenizer_class": "PreTrainedTokenizerFast".',
                id="tokenizer-rebuilt",
            )
        return tokenizer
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


class _Files:
    """A saved tokenizer, in a folder or on the Hub."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        folder = Path(name).expanduser()
        self._name, self._location, self._keywords = name, str(folder) if folder.is_dir() else name, keywords
        self._path = self._file("tokenizer.json")
        self._settings = self._json("tokenizer_config.json")

    def through_transformers(self) -> HuggingFaceTokenizer:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        try:
            loaded = AutoTokenizer.from_pretrained(self._location, **self._keywords, trust_remote_code=False)
        except (ValueError, OSError) as error:
            if not self._path:
                raise
            loaded = PreTrainedTokenizerFast.from_pretrained(self._location, **self._keywords)
            if kind := self._settings.get("tokenizer_class"):
                warn(
                    f"transformers does not load `{self._name}` as a {kind}, so its tokenizer.json is used as it is. "
                    f"{first_line(error)}",
                    id="tokenizer-class-unused",
                )
        if not loaded.is_fast:
            raise ValueError("It has no fast form, and only those are supported.")
        eos_token_id = self._models_eos_token_id() if loaded.eos_token_id is None else loaded.eos_token_id
        return HuggingFaceTokenizer(self._name, loaded.backend_tokenizer, eos_token_id, loaded)

    def tokenizer(self) -> HuggingFaceTokenizer | None:
        """tokenizer.json as it is. None when that and the keywords do not say enough."""
        if self._keywords.keys() - _PLAIN_KEYWORDS or not self._path:
            return None
        backend = tokenizers.Tokenizer.from_file(str(self._path))
        eos = (
            self._keywords.get("eos_token")
            or self._settings.get("eos_token")
            or self._json("special_tokens_map.json").get("eos_token")
        )
        if eos is None:
            return HuggingFaceTokenizer(self._name, backend, self._models_eos_token_id())
        eos_token_id = backend.token_to_id(eos["content"] if isinstance(eos, dict) else eos)
        return None if eos_token_id is None else HuggingFaceTokenizer(self._name, backend, eos_token_id)

    def settings_change(self, plain: HuggingFaceTokenizer) -> bool:
        """Whether tokenizer_config.json contradicts tokenizer.json, so that transformers may give other ids."""
        as_saved = {"add_bos_token": bool(plain.opening), "add_eos_token": bool(plain.closing)}
        as_saved["split_special_tokens"] = False
        added = self._settings.get("added_tokens_decoder") or ()
        return any(self._settings.get(key) not in (None, value) for key, value in as_saved.items()) or any(
            int(index) >= plain.vocab_size for index in added
        )

    def _models_eos_token_id(self) -> int | None:
        found = self._json("config.json").get("eos_token_id")
        found = found[0] if isinstance(found, list) else found
        if found is not None and not (type(found) is int and 0 <= found < 2**32):
            raise ValueError(f"Its end-of-text id, {found!r}, is not a token id.")
        return found

    def _json(self, name: str) -> dict[str, Any]:
        path = self._file(name)
        return json.loads(path.read_bytes()) if path else {}

    def _file(self, name: str) -> Path | None:
        if Path(self._location).is_dir():
            return Path(self._location, name) if Path(self._location, name).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        keywords = {key: self._keywords[key] for key in _HUB_KEYWORDS if key in self._keywords}
        try:
            return Path(hf_hub_download(self._location, name, **keywords))
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError) and name == "tokenizer.json":
                raise  # The hub is out of reach, and transformers would do no better.
            return None
