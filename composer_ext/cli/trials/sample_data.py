"""The start of a dataset, in a scratch folder, so that a rehearsal is quick and leaves the original untouched."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from composer_ext.train.config.data import BUILTIN, BYTES, LoaderConfig, StreamConfig
from composer_ext.train.data.collate import IGNORED_LABEL
from composer_ext.train.data.corpus import Corpus, digest
from composer_ext.train.data.documents import read_pieces
from composer_ext.train.data.example_file import Summary
from composer_ext.train.data.examples import Example, ExampleMaker
from composer_ext.train.data.finetuning import make_examples, require_examples, rows_of, warn_of_losses
from composer_ext.train.data.mds import is_mds
from composer_ext.train.data.sources import find_corpus
from composer_ext.train.data.tokenizer import Tokenizer

_FILES, _BYTES_A_FILE, _ROWS = 4, 2**20, 256
_CHARACTERS_SHOWN = 400


class Sampled(NamedTuple):
    settings: dict[str, Any]
    """The stream's, for the rehearsal."""
    change: str | None = None
    example: str | None = None


def sampled_text(stream: StreamConfig, loader: LoaderConfig, train: bool, mirror: Path) -> Sampled:
    stream = _writing_only_in(mirror, stream)
    settings = stream.model_dump(exclude_none=True, exclude_defaults=True)
    if stream.local == BUILTIN or is_mds(stream):
        return Sampled(settings)
    corpus = find_corpus(stream, loader, train, start_only=True)
    if corpus.size is not None and corpus.size <= 2 * _FILES * _BYTES_A_FILE:
        return Sampled(settings)
    file = _written(mirror / f"{digest(corpus.origins)}.jsonl", _start_of(corpus, stream.column))
    weight = stream.model_dump(include={"proportion", "repeat", "choose"})
    return Sampled(weight | {"local": str(file), "split": corpus.split}, f"only the start of {corpus.name}")


def sampled_examples(
    stream: StreamConfig,
    loader: LoaderConfig,
    train: bool,
    mirror: Path,
    tokenizer: Tokenizer,
    real_length: int,
    length: int,
) -> Sampled:
    """The first examples are made as the run makes them, and then cut down to `length` tokens around an answer."""
    corpus = find_corpus(_writing_only_in(mirror, stream), loader, train, start_only=True)
    maker, summary = ExampleMaker(tokenizer, loader.dataset, stream.preprocessing_fn, real_length), Summary()
    examples = list(make_examples(islice(rows_of(corpus, maker, lambda _: None), _ROWS), maker, summary))
    name = f"the start of {corpus.name}" if summary.rows_read == _ROWS else corpus.name
    require_examples(summary, name, real_length)
    warn_of_losses(summary, name, real_length)
    rows = [_around_answer(example, length) for example in examples]
    file = _written(mirror / f"{digest([corpus.name, rows])}.jsonl", rows)
    example = f"The first example of {corpus.name}, with its learnt tokens in ⟦ ⟧: {marked(examples[0], tokenizer)}"
    change = f"{len(rows)} examples of {corpus.name}, cut to {length} tokens"
    return Sampled({"local": str(file)}, change, example)


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text on one line, with special tokens and escapes for what can't be seen."""
    parts = []
    for learnt, tokens in groupby(zip(example.learnt, example.ids.tolist(), strict=True), key=lambda token: token[0]):
        ids = [token_id for _, token_id in tokens]
        if tokenizer.pretrained is not None:
            text = tokenizer.pretrained.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        elif tokenizer.name == BYTES and max(ids) < tokenizer.vocab_size:
            text = bytes(ids).decode(errors="replace")
        else:
            text = str(ids)
        if len(text) > _CHARACTERS_SHOWN:
            text = f"{text[: _CHARACTERS_SHOWN // 2]} … {text[-_CHARACTERS_SHOWN // 2 :]}"
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
        parts.append(f"⟦{text}⟧" if learnt else text)
    return "".join(parts)


def _writing_only_in(mirror: Path, stream: StreamConfig) -> StreamConfig:
    """Reading unpacks shards and fills caches. What stands in for a folder is at its absolute path under `mirror`."""
    if stream.hf_name:
        return stream.model_copy(update={"hf_kwargs": {**(stream.hf_kwargs or {}), "cache_dir": str(mirror / "hub")}})
    if stream.remote:  # With no `local`, shards go to the cache, which is the scratch folder's.
        return stream.model_copy(update={"local": None})
    if not is_mds(stream):
        return stream
    local = Path(str(stream.local)).expanduser().resolve()
    copy = mirror / local.relative_to(local.anchor)
    # Compressed shards are unpacked beside themselves: here, beside links to them.
    if not (folder := copy / (stream.split or "")).exists():
        folder.mkdir(parents=True)
        for shard in (local / (stream.split or "")).iterdir():
            (folder / shard.name).symlink_to(shard)
    return stream.model_copy(update={"local": str(copy)})


def _start_of(corpus: Corpus, column: str) -> Iterator[dict[str, str]]:
    for part in corpus.parts[:_FILES]:
        characters = 0
        for text, _ in read_pieces(part, column, lambda _: None):
            yield {"text": text}
            if (characters := characters + len(text)) >= _BYTES_A_FILE:
                break


def _around_answer(example: Example, length: int) -> dict[str, list[int]]:
    start = max(int(example.learnt.argmax()) - length // 4, 0)
    ids, learnt = (values[start : start + length] for values in example)
    return {"input_ids": ids.tolist(), "labels": np.where(learnt, ids.astype(np.int64), IGNORED_LABEL).tolist()}


def _written(file: Path, rows: Iterable[dict[str, Any]]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file
