"""Samples from text: the built-in corpus, or the user's files."""

import hashlib
from collections.abc import Sequence

import numpy as np

from composer_ext.console import notice
from composer_ext.errors import ComposerExtError
from composer_ext.train.data.corpus import Corpus, digest, is_training_split
from composer_ext.train.data.documents import cut_document
from composer_ext.train.data.source import Sample, SampleFormat, even_shards
from composer_ext.train.data.tokenizer import Tokenizer
from composer_ext.train.data.tokens import TokenFile, cached_tokens, tokenize

BUILTIN_NAME = "the built-in corpus"


class TextSource:
    """A run of tokens, cut into samples. Evaluation keeps the last, shorter one."""

    def __init__(
        self,
        name: str,
        origins: Sequence[str],
        tokens: TokenFile | np.ndarray,
        span: range,
        form: SampleFormat,
        train: bool,
    ) -> None:
        self.name, self._tokens, self._span, self._form = name, tokens, span, form
        length = form.length
        if isinstance(tokens, TokenFile):
            content, self.largest_id = tokens.identity, tokens.largest_id
        else:
            content, self.largest_id = hashlib.sha256(tokens.tobytes()).hexdigest(), int(tokens.max())
        self.identity = digest([content, span.start, span.stop, length])
        self.origins = dict.fromkeys(origins, (span.start / len(tokens), span.stop / len(tokens)))
        self._count = len(span) // length + (not train and len(span) % length > 1)
        self.shard_sizes = even_shards(self._count)
        if not self._count:
            raise ComposerExtError(
                f"There is too little text in {name}.",
                f"It has {len(span):,} tokens, and one sample needs {length:,}.",
                "Add text, or lower max_seq_len.",
                id="data-too-small",
            )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        part = self._span[index * self._form.length : (index + 1) * self._form.length]
        return self._form.sample(self._tokens[part.start : part.stop])


def builtin_source(split: str | None, tokenizer: Tokenizer, form: SampleFormat, train: bool) -> TextSource:
    """The Python language reference, which comes with Python."""
    from pydoc_data.topics import topics

    # Its topics quote one another at length, which would put training text in the held-out part.
    paragraphs = dict.fromkeys(part.strip("\n") for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    tokens = np.concatenate(list(tokenize(cut_document(f"{part}\n\n" for part in paragraphs), tokenizer)))
    span = _divide(len(tokens), split or ("train" if train else "val"), BUILTIN_NAME)
    if train:
        notice(
            f"Training on {BUILTIN_NAME}: {len(span):,} tokens of Python's documentation, enough only to try things "
            "out. For real data, set the dataset's `local` (in the shipped YAMLs: variables.data_local=PATH)."
        )
    return TextSource(BUILTIN_NAME, [BUILTIN_NAME], tokens, span, form, train)


def text_source(corpus: Corpus, column: str, tokenizer: Tokenizer, form: SampleFormat, train: bool) -> TextSource:
    tokens = cached_tokens(corpus, tokenizer, column)
    if not len(tokens):
        raise ComposerExtError(
            f"There is no text in {corpus.name}.", "Every file is empty or blank.", "Check `local`.", id="data-empty"
        )
    span = range(len(tokens))
    if corpus.split:
        span = _divide(len(tokens), corpus.split, corpus.name)
        part = f"{'last' if span.start else 'first'} {len(span):,} of its {len(tokens):,} tokens"
        notice(f"{corpus.name} has no splits of its own, so `{corpus.split}` is the {part}.")
    return TextSource(corpus.name, corpus.origins, tokens, span, form, train)


def _divide(count: int, split: str, name: str) -> range:
    """The last hundredth is held out; of a small corpus, up to a tenth."""
    cut = count - max(count // 100, min(count // 10, 2**16))
    return range(cut) if is_training_split(split, name) else range(cut, count)
