"""Samples for fine-tuning: a corpus's examples, one to a row or packed."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from composer_ext.console import notice
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.data import DatasetConfig, StreamConfig
from composer_ext.train.data.cache import cache_folder, cached
from composer_ext.train.data.corpus import Corpus, digest, is_training_split
from composer_ext.train.data.example_file import ExampleFile, Summary, write_examples
from composer_ext.train.data.examples import Example, ExampleMaker, Note
from composer_ext.train.data.packing import pack
from composer_ext.train.data.processes import on_all_cores
from composer_ext.train.data.rows import Advance, Row, read_rows
from composer_ext.train.data.source import Sample, even_shards, padded
from composer_ext.train.data.tokenizer import Tokenizer

_JOB_ROWS = 256
# Of data without splits, every tenth row is held out at first, and every hundredth after so many.
_SMALL_CORPUS_ROWS = 2560


class ExampleSource:
    def __init__(
        self, corpus: Corpus, stream: StreamConfig, settings: DatasetConfig, tokenizer: Tokenizer, length: int
    ) -> None:
        self.name, self._length, self._packs = corpus.name, length, settings.packs
        maker = ExampleMaker(tokenizer, settings, stream.preprocessing_fn, length)
        most = settings.examples_in_a_row(length)
        trains = None if corpus.split is None else is_training_split(corpus.split, corpus.name)

        def write(path: Path, advance: Advance) -> None:
            summary = Summary()
            examples = make_examples(rows_of(corpus, maker, advance), maker, summary)
            rows = pack(examples, length, most) if self._packs else ([example] for example in examples)
            write_examples(path, rows, summary, corpus.stamp)

        key = digest([maker.identity, most, trains, *corpus.origins])
        self._file = cached(cache_folder() / "examples" / f"{key}.examples", corpus, ExampleFile, write)
        self.largest_id, self.identity = self._file.largest_id, digest([self._file.identity, length])
        self.origins = dict.fromkeys(corpus.origins, {None: (0.0, 1.0), True: (0.0, 0.9), False: (0.9, 1.0)}[trains])
        self.shard_sizes = even_shards(len(self))
        if trains is not None:
            notice(
                f"{corpus.name} has no splits of its own, so `val` is every tenth row (every hundredth after the "
                f"first {_SMALL_CORPUS_ROWS:,}), and `train` is the rest."
            )
        summary = self._file.summary
        require_examples(summary, self.name, length)
        notice(self._description(summary))
        warn_of_losses(summary, self.name, length)

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, index: int) -> Sample:
        row = self._file[index]
        ids, learnt, starts = (padded(values, self._length) for values in row)
        starts[0] = False  # So that `sequence_id` counts from 0.
        return Sample(ids, len(row.ids), learnt, starts if self._packs else None, positions_restart=self._packs)

    def _description(self, summary: Summary) -> str:
        padding = 1 - summary.tokens / (len(self) * self._length)
        sentences = [
            f"{self.name}: {summary.examples:,} examples in {len(self):,} samples of {self._length:,} tokens. "
            f"{summary.learnt:,} of their {summary.tokens:,} tokens are learnt. Padding takes {padding:.0%}."
        ]
        if padding > 0.5 and not self._packs:
            sentences.append("`packing_ratio: auto` would fill the samples.")
        if found := summary.notes.get(Note.EARLIER_ANSWERS):
            sentences.append(f"In {found[0]:,} rows only the last answer is learnt: see `target_responses: all`.")
        if found := summary.notes.get(Note.SEVERAL_EXAMPLES):
            sentences.append(f"{found[0]:,} rows became several examples, since the template rewrites earlier turns.")
        return " ".join(sentences)


def rows_of(corpus: Corpus, maker: ExampleMaker, advance: Advance) -> Iterator[Row]:
    """The rows of the corpus's split. Data is often sorted by topic, so the held-out rows are spread through it."""
    trains = None if corpus.split is None else is_training_split(corpus.split, corpus.name)
    rows = (row for part in corpus.parts for row in read_rows(part, maker.columns, advance))
    for number, row in enumerate(rows, start=1):
        held_out = number % (10 if number <= _SMALL_CORPUS_ROWS else 100) == 0
        if trains is None or trains != held_out:
            yield row


def make_examples(rows: Iterable[Row], maker: ExampleMaker, summary: Summary) -> Iterator[Example]:
    """The examples of the rows, counted in `summary` as they come."""
    rows = iter(rows)
    jobs = iter(lambda: list(islice(rows, _JOB_ROWS)), [])
    for results in on_all_cores(lambda job: [(row.place, *maker(row)) for row in job], jobs):
        for place, examples, notes in results:
            summary.rows_read += 1
            for note in notes:
                count, first = summary.notes.get(note, (0, place))
                summary.notes[note] = count + 1, first
            for example in examples:
                summary.examples += 1
                summary.tokens += len(example.ids)
                summary.learnt += int(np.count_nonzero(example.learnt))
                yield example


def require_examples(summary: Summary, name: str, length: int) -> None:
    if summary.examples:
        return
    without, cut = (summary.notes.get(note, (0, ""))[0] for note in (Note.NO_ANSWER, Note.CUT_BEFORE_ANSWER))
    raise ComposerExtError(
        f"There is no example to learn from in {name}.",
        f"Of its {summary.rows_read:,} rows, {without:,} have no answer, and in {cut:,} the answer starts after "
        f"max_seq_len, {length:,} tokens.",
        "Raise max_seq_len." if cut else "Check the data and the dataset's `split`.",
        id="data-empty",
    )


def warn_of_losses(summary: Summary, name: str, length: int) -> None:
    def rows(note: Note) -> str:
        count, first = summary.notes[note]
        return f"{count:,} of the {summary.rows_read:,} rows of {name} (the first: {first})"

    if Note.NO_ANSWER in summary.notes:
        warn(f"There is no answer to learn in {rows(Note.NO_ANSWER)}. They are left out.", id="answers-missing")
    if Note.CUT_BEFORE_ANSWER in summary.notes:
        warn(
            f"An answer starts after max_seq_len, {length:,} tokens, in {rows(Note.CUT_BEFORE_ANSWER)}. "
            "Those examples are left out.",
            id="answers-cut-off",
        )
    if Note.CUT_IN_ANSWER in summary.notes:
        warn(
            f"The answers run past max_seq_len, {length:,} tokens, in {rows(Note.CUT_IN_ANSWER)}. "
            "They are learnt only that far, without their end.",
            id="answers-cut-short",
        )
    if Note.COLUMN_UNUSED in summary.notes:
        warn(
            f"A `system`, `tools`, `response` or `completion` does not reach the model in {rows(Note.COLUMN_UNUSED)}. "
            "Write the whole conversation as `messages`, and for `tools` use a chat template that writes them.",
            id="columns-unused",
        )
