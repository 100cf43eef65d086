"""Documents become tokens, end to end. Their cache has the ids after its header, in as few bytes as they need."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from composer_ext.errors import ComposerExtError
from composer_ext.train.config.data import BYTES, TEXT_COLUMN
from composer_ext.train.data.cache import CacheFile, cache_folder, cached, writing
from composer_ext.train.data.corpus import Corpus, digest
from composer_ext.train.data.documents import Piece, read_pieces
from composer_ext.train.data.processes import on_all_cores
from composer_ext.train.data.rows import Advance
from composer_ext.train.data.tokenizer import Tokenizer

VERSION = 1
_JOB_CHARACTERS = 2**20


class TokenFile(CacheFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, VERSION)
        self._dtype, self._count = np.dtype(self.header["dtype"]), self.header["count"]
        if self.size != self._count * self._dtype.itemsize:
            raise ValueError(f"{path} is cut short.")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._count)
        size = self._dtype.itemsize
        return np.frombuffer(self.read(start * size, (stop - start) * size), self._dtype)


def cached_tokens(corpus: Corpus, tokenizer: Tokenizer, column: str = TEXT_COLUMN) -> TokenFile:
    """Every rank must call this."""

    def write(path: Path, advance: Advance) -> None:
        pieces = (piece for part in corpus.parts for piece in read_pieces(part, column, advance))
        _write(path, tokenize(pieces, tokenizer), tokenizer.vocab_size, corpus.stamp)

    key: list[object] = [tokenizer.identity, *corpus.origins]
    if column != TEXT_COLUMN:  # Caches from before there was a choice keep their names.
        key.append({"column": column})
    return cached(cache_folder() / "tokens" / f"{digest(key)}.tokens", corpus, TokenFile, write)


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The documents' ids, end to end, with an end-of-text token after each document."""
    before, after = np.array(tokenizer.opening, np.uint32), np.array(document_ending(tokenizer), np.uint32)

    def encode(job: tuple[bool, list[Piece]]) -> np.ndarray:
        new_document, batch = job
        parts = []
        for ids, (_, last) in zip(tokenizer.encode([text for text, _ in batch]), batch, strict=True):
            parts += [before] * new_document + [ids] + [after] * last
            new_document = last
        return np.concatenate(parts)

    # Bytes need no work, so it would only cost time to send them to another process.
    return map(encode, _jobs(pieces)) if tokenizer.name == BYTES else on_all_cores(encode, _jobs(pieces))


def document_ending(tokenizer: Tokenizer) -> list[int]:
    ending = list(tokenizer.closing)
    if tokenizer.eos_token_id is not None and ending[-1:] != [tokenizer.eos_token_id]:
        ending.append(tokenizer.eos_token_id)
    if not ending:
        raise ComposerExtError(
            f"The tokenizer `{tokenizer.name}` can't mark where a document ends.",
            "It has no end-of-text token.",
            "Name one of its tokens in tokenizer.kwargs.eos_token.",
            id="eos-token-missing",
        )
    return ending


def _write(path: Path, arrays: Iterable[np.ndarray], vocab_size: int, stamp: str) -> None:
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
    content, count, largest_id = hashlib.sha256(), 0, 0
    with writing(path) as (file, header):
        for ids in arrays:
            data = ids.astype(dtype).tobytes()
            file.write(data)
            content.update(data)
            count, largest_id = count + len(ids), max(largest_id, int(ids.max(initial=0)))
        header |= {"version": VERSION, "dtype": dtype.str, "count": count, "largest_id": largest_id}
        header |= {"identity": content.hexdigest(), "stamp": stamp}


def _jobs(pieces: Iterable[Piece]) -> Iterator[tuple[bool, list[Piece]]]:
    """Batches of pieces, each with whether it starts a document."""
    batch: list[Piece] = []
    new_document, characters = True, 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece[0]) + 64  # A short row still costs an array.
        if characters >= _JOB_CHARACTERS:
            yield new_document, batch
            batch, new_document, characters = [], piece[1], 0
    if batch:
        yield new_document, batch
