"""The rows of MDS shards, as llm-foundry's converters write them: samples of text, or examples for fine-tuning."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.data import StreamConfig
from composer_ext.train.data.corpus import Corpus, digest, stamp_of
from composer_ext.train.data.examples import are_aligned
from composer_ext.train.data.files import MDS_INDEX
from composer_ext.train.data.rows import Row
from composer_ext.train.data.shards import Shards, explained
from composer_ext.train.data.source import Sample, SampleFormat
from composer_ext.train.data.tokenizer import Tokenizer


def is_mds(stream: StreamConfig) -> bool:
    if not stream.local:
        return bool(stream.remote)
    with suppress(OSError):  # Reading the folder as text then says what is wrong with it.
        return bool(stream.remote) or Path(stream.local, stream.split or "", MDS_INDEX).expanduser().is_file()
    return False


class MDSSource:
    """Rows with a `tokens` column or a column of text. A row is a sample."""

    def __init__(self, shards: Shards, column: str, tokenizer: Tokenizer, form: SampleFormat, bytes_dtype: str) -> None:
        self.shards, self._column, self._tokenizer = shards, column, tokenizer
        self._form, self._bytes_dtype = form, bytes_dtype
        self.name, self.shard_sizes, self.origins = shards.name, shards.sizes, {shards.name: (0.0, 1.0)}
        first, length = shards.row(0), form.length
        self.identity = digest([shards.contents, length, self._ids(first)[:length].tolist()])
        if column in first:
            warn(
                f"{self.name} holds text, so each row is cut or padded to {length} tokens. --concat_tokens packs it.",
                id="rows-not-packed",
            )
        elif (stored := len(self._ids(first))) != length:
            outcome = "the rest of each is not used" if stored > length else "they are padded"
            warn(
                f"Rows of {self.name} have {stored} tokens and max_seq_len is {length}, so {outcome}.",
                id="row-length-differs",
            )

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> Sample:
        return self.sample_of(self.shards.row(index))

    def sample_of(self, row: dict[str, Any]) -> Sample:
        return self._form.sample(self._ids(row))

    def _ids(self, row: dict[str, Any]) -> np.ndarray:
        if isinstance(text := row.get(self._column), str | bytes):
            tokenizer, text = self._tokenizer, text if isinstance(text, str) else text.decode()
            return np.concatenate([tokenizer.opening, *tokenizer.encode([text]), tokenizer.closing]).astype(np.int64)
        if isinstance(tokens := row.get("tokens"), bytes):
            with explained(f"`tokens` as {self._bytes_dtype} (the dataset's token_encoding_type)", self.name):
                return np.frombuffer(tokens, self._bytes_dtype)
        if isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "iu":
            return tokens
        raise ComposerExtError(
            f"{self.name} is not pretraining data.",
            f"It needs a `tokens` column of integers or a `{self._column}` column, and has {', '.join(row)}.",
            "Convert it with llm-foundry's convert_dataset_json.py. Chats need `name: finetuning`.",
            id="data-columns",
        )


def mds_corpus(shards: Shards, bytes_dtype: str) -> Corpus:
    """Fine-tuning data, which is read once from end to end, as a file is."""

    def rows(columns: Collection[str]) -> Iterator[Row]:
        for index in range(len(shards)):
            values = shards.row(index)
            if values.keys() >= {"input_ids", "labels"}:
                with explained(f"Row {index + 1}, with ids of type {bytes_dtype} (token_encoding_type),", shards.name):
                    values = _tokenized(values, bytes_dtype)
            yield Row(f"{shards.name}, row {index + 1}", values)

    stamp = digest([shards.contents, bytes_dtype, stamp_of([shards.index_file])])
    return Corpus(shards.name, [rows], [shards.name], stamp)


def _tokenized(values: dict[str, Any], bytes_dtype: str) -> dict[str, Any]:
    arrays = {
        key: np.frombuffer(value, bytes_dtype) if isinstance(value, bytes) else np.asarray(value)
        for key, value in values.items()
        if key in ("input_ids", "labels", "attention_mask")
    }
    lists = {key: array.tolist() for key, array in arrays.items()}
    # In llm-foundry's older shards, `input_ids` is the prompt and `labels` is the answer.
    return lists if are_aligned(arrays["input_ids"], arrays["labels"]) else {"turns": [lists]}
