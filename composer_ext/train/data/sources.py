"""A stream's settings become its source of samples."""

from pathlib import Path

from composer_ext.errors import ComposerExtError
from composer_ext.train.config.data import BUILTIN, FINETUNING, LoaderConfig, StreamConfig
from composer_ext.train.config.load import SHIPPED
from composer_ext.train.data.batches import require_in_vocabulary
from composer_ext.train.data.corpus import Corpus, local_corpus
from composer_ext.train.data.files import EXAMPLE_FILES, TEXT_FILES
from composer_ext.train.data.finetuning import ExampleSource
from composer_ext.train.data.hub import hub_corpus
from composer_ext.train.data.mds import MDSSource, is_mds, mds_corpus
from composer_ext.train.data.shards import DiskLimit, Shards
from composer_ext.train.data.source import SampleFormat, Source
from composer_ext.train.data.text import TextSource, builtin_source, text_source
from composer_ext.train.data.tokenizer import Tokenizer


def build_source(
    stream: StreamConfig,
    config: LoaderConfig,
    tokenizer: Tokenizer,
    length: int,
    vocab_size: int,
    train: bool,
    limit: DiskLimit | None,
) -> Source:
    settings = config.dataset
    form = SampleFormat(length, settings.eos_token_id, settings.bos_token_id)
    source: TextSource | ExampleSource
    if stream.local == BUILTIN and stream.remote:
        cause = f"`local: {BUILTIN}` means the built-in data, not a folder for downloads."
        raise ComposerExtError(
            f"{stream.remote} would not be read.", cause, "Set `local` to a folder, or null.", id="remote-unused"
        )
    if config.name == FINETUNING:
        source = ExampleSource(find_corpus(stream, config, train, limit), stream, settings, tokenizer, length)
    elif stream.local == BUILTIN:
        source = builtin_source(stream.split, tokenizer, form, train)
    elif is_mds(stream):
        return MDSSource(_shards(stream, train, limit), stream.column, tokenizer, form, settings.token_encoding_type)
    else:
        source = text_source(find_corpus(stream, config, train), stream.column, tokenizer, form, train)
    require_in_vocabulary(source.largest_id, vocab_size, source.name)
    return source


def find_corpus(
    stream: StreamConfig, config: LoaderConfig, train: bool, limit: DiskLimit | None = None, start_only: bool = False
) -> Corpus:
    """With `start_only`, no more of a Hub data set is downloaded than is read."""
    if stream.hf_name:
        return hub_corpus(stream, train, start_only)
    if stream.local == BUILTIN and config.name == FINETUNING:
        return local_corpus(SHIPPED / "chats.jsonl", stream.split, EXAMPLE_FILES, train)
    if is_mds(stream):
        return mds_corpus(_shards(stream, train, limit), config.dataset.token_encoding_type)
    tiers = EXAMPLE_FILES if config.name == FINETUNING else TEXT_FILES
    return local_corpus(Path(str(stream.local)).expanduser(), stream.split, tiers, train)


def _shards(stream: StreamConfig, train: bool, limit: DiskLimit | None) -> Shards:
    shards = Shards(stream, limit)
    shards.report(train)
    return shards
