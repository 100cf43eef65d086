"""A loader's settings become a Composer DataSpec."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise, product
from math import ceil
from pathlib import Path
from typing import Any

import torch
from composer.core import DataSpec
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_ext.errors import ComposerExtError, warn
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.data import BUILTIN, SCHEDULER_HINTS, DatasetConfig, LoaderConfig, StreamConfig
from composer_ext.train.data.batches import RankSampler, TokenDataset, raise_if_failed, require_in_vocabulary
from composer_ext.train.data.collate import count_tokens
from composer_ext.train.data.mds import DiskLimit, MDSSource, is_mds
from composer_ext.train.data.order import Order
from composer_ext.train.data.source import SampleFormat, Source
from composer_ext.train.data.text import BUILTIN_NAME, builtin_source, text_source
from composer_ext.train.data.tokenizer import Tokenizer

_BUILTIN_EPOCH_BATCHES = 100
# At any of these limits, one rank's order or batch takes several GiB.
_MOST_SHARD_USES, _MOST_BLOCK_SAMPLES, _MOST_BATCH_TOKENS = 2**26, 2**28, 2**30


def build_loader(
    config: LoaderConfig,
    tokenizer: Tokenizer,
    *,
    device_batch_size: int,
    max_seq_len: int,
    vocab_size: int,
    seed: int,
    train: bool,
    ranks: RankLayout,
    subset_batches: int = -1,
) -> DataSpec:
    """Every rank must call this.

    Composer counts `train_subset_num_batches` from where a run resumed, so the loader ends the epoch itself.
    """
    settings, data_ranks = config.dataset, ranks.data_parallel_size
    _warn_of_settings(settings, tokenizer, max_seq_len)
    length = settings.max_seq_len or max_seq_len
    drop_last = train if config.drop_last is None else config.drop_last
    limit = DiskLimit(settings.cache_limit) if settings.cache_limit else None
    form = SampleFormat(length, settings.eos_token_id, settings.bos_token_id)
    try:
        sources = [_source(stream, settings, tokenizer, form, vocab_size, train, limit) for stream in settings.sources]
    except OSError as error:
        raise ComposerExtError(
            f"{error.filename} can't be read.", f"{error.strerror}.", "Mend or remove it.", id="data-unreadable"
        ) from None
    if limit:
        limit.require_room(settings.shuffle_block_size if settings.shuffle else 0)

    batch_size = device_batch_size * data_ranks
    needed = batch_size if drop_last else data_ranks if train else 1
    counts = _counts(settings, [len(source) for source in sources])
    if sum(counts) < needed and settings.local == BUILTIN and not settings.epoch_size:
        counts = [counts[0] * ceil(batch_size * (_BUILTIN_EPOCH_BATCHES if train else 1) / counts[0])]
    if sum(counts) < needed:
        raise ComposerExtError(
            f"There is less than one batch of data in {', '.join(source.name for source in sources)}.",
            f"An epoch has {sum(counts):,} samples of {length:,} tokens, and a batch takes {batch_size:,}.",
            f"Add data, or lower max_seq_len or {'global_train_batch_size' if train else 'device_eval_batch_size'}.",
            id="data-too-small",
        )
    _require_within_limits(settings, sources, counts, device_batch_size * length)
    _warn_of_unused_streams(settings, sources, counts)
    order = Order(
        [source.shard_sizes for source in sources],
        counts,
        seed if settings.shuffle_seed is None else settings.shuffle_seed,
        settings.shuffle,
        settings.shuffle_block_size,
        same_choice=settings.sampling_method == "fixed",
    )
    dataset = TokenDataset(sources, order, vocab_size)
    _require_same_on_all_ranks(dataset)
    loader = DataLoader(
        dataset,
        device_batch_size,
        sampler=RankSampler(dataset, data_ranks, ranks.data_parallel_rank, train, max(subset_batches, 0) * batch_size),
        collate_fn=lambda batch: batch,
        drop_last=drop_last,
        pin_memory=config.pin_memory and torch.cuda.is_available(),
        # Without a generator of its own, each new iterator draws from the global one, which dropout uses.
        generator=torch.Generator(),
        **_workers(config),
    )
    return DataSpec(loader, batch_transforms=raise_if_failed, get_num_tokens_in_batch=count_tokens)


def warn_if_not_held_out(train: DataSpec, evaluation: DataSpec) -> None:
    sources = (spec.dataloader.dataset.sources for spec in (train, evaluation))  # type: ignore[union-attr]
    for trained, evaluated in product(*sources):
        for origin in sorted(trained.origins.keys() & evaluated.origins.keys()):
            starts, stops = zip(trained.origins[origin], evaluated.origins[origin], strict=True)
            if max(starts) < min(stops) or trained.origins.keys() != evaluated.origins.keys():
                warn(
                    f"Evaluation uses text that is also trained on ({origin}), so its loss will look too good. "
                    "Give the train loader `split: train` and the eval loader `split: val`, or separate data.",
                    id="eval-overlaps-training",
                )
                return


def _source(
    stream: StreamConfig,
    settings: DatasetConfig,
    tokenizer: Tokenizer,
    form: SampleFormat,
    vocab_size: int,
    train: bool,
    limit: DiskLimit | None,
) -> Source:
    if stream.local == BUILTIN:
        if stream.remote:
            cause = f"`local: {BUILTIN}` means {BUILTIN_NAME}, not a folder for downloads."
            raise ComposerExtError(
                f"{stream.remote} would not be read.", cause, "Set `local` to a folder, or null.", id="remote-unused"
            )
        text = builtin_source(stream.split, tokenizer, form, train)
    elif is_mds(stream):
        shards = MDSSource(stream, tokenizer, form, settings.token_encoding_type, limit)
        shards.report(train)
        return shards
    elif (local := Path(str(stream.local)).expanduser()).exists():
        text = text_source(local, stream.split, tokenizer, form, train)
    else:
        raise ComposerExtError(
            f"There is no data at {stream.local}.",
            "A URL belongs in `remote`." if "://" in str(stream.local) else f"{local.absolute()} does not exist.",
            f"Set the dataset's `local` to a .txt or .jsonl file, a folder of them or of MDS shards, or `{BUILTIN}`.",
            id="data-missing",
        )
    require_in_vocabulary(text.largest_id, vocab_size, text.name)
    return text


def _counts(settings: DatasetConfig, sizes: Sequence[int]) -> list[int]:
    """How many samples an epoch takes from each source."""
    streams = list(zip(settings.sources, sizes, strict=True))
    weights = [
        Fraction(str(stream.proportion))
        if stream.proportion is not None
        else stream.choose
        if stream.choose is not None
        else int(size * Fraction(str(1 if stream.repeat is None else stream.repeat)))
        for stream, size in streams
    ]
    total = settings.epoch_size or sum(weights if streams[0][0].proportion is None else sizes)
    edges = [round(Fraction(edge * total) / (sum(weights) or 1)) for edge in accumulate(weights, initial=0)]
    return [stop - start for start, stop in pairwise(edges)]


def _require_within_limits(
    settings: DatasetConfig, sources: Sequence[Source], counts: Sequence[int], batch_tokens: int
) -> None:
    uses = sum(count // len(source) * len(source.shard_sizes) for source, count in zip(sources, counts, strict=True))
    if uses > _MOST_SHARD_USES:
        raise ComposerExtError(
            f"An epoch of {sum(counts):,} samples is too long to put in order.",
            f"The data has {sum(map(len, sources)):,} samples, so its shards would be used {uses:,} times. "
            f"The limit is {_MOST_SHARD_USES:,}.",
            "Lower the dataset's epoch_size, `repeat` or `choose`: they count samples, and `b` is a billion. "
            "max_duration sets the length of the run.",
            id="data-too-large",
        )
    if (block := min(settings.shuffle_block_size, sum(counts))) > _MOST_BLOCK_SAMPLES:
        raise ComposerExtError(
            f"A block of {block:,} samples is too large to shuffle.",
            f"Every rank holds its order in memory, and the limit is {_MOST_BLOCK_SAMPLES:,}.",
            "Lower the dataset's shuffle_block_size.",
            id="data-too-large",
        )
    if batch_tokens > _MOST_BATCH_TOKENS:
        raise ComposerExtError(
            f"A batch of {batch_tokens:,} tokens on each rank is too large.",
            f"The limit is {_MOST_BATCH_TOKENS:,}.",
            "Lower max_seq_len or the batch size, which counts samples.",
            id="data-too-large",
        )


def _warn_of_unused_streams(settings: DatasetConfig, sources: Sequence[Source], counts: Sequence[int]) -> None:
    for stream, source, count in zip(settings.sources, sources, counts, strict=True):
        if not count and 0 not in (stream.proportion, stream.repeat, stream.choose):
            warn(
                f"No sample of {source.name} is used: its share of an epoch is less than one. "
                "Raise its `proportion` or `repeat`, or the dataset's epoch_size.",
                id="stream-unused",
            )


def _workers(config: LoaderConfig) -> dict[str, Any]:
    if not config.num_workers:
        return {}
    keys = {"num_workers", "prefetch_factor", "persistent_workers", "timeout"}
    # Forked workers inherit the open cache file, and so keep their tokens if another job replaces it.
    return config.model_dump(include=keys) | {"multiprocessing_context": "fork"}


def _warn_of_settings(settings: DatasetConfig, tokenizer: Tokenizer, max_seq_len: int) -> None:
    if unused := [key for key in SCHEDULER_HINTS if getattr(settings, key) is not None]:
        warn(
            f"The dataset's {', '.join(unused)} had no effect: samples are ordered as docs/data.md describes.",
            id="key-unused",
        )
    if settings.max_seq_len not in (None, max_seq_len):
        warn(
            f"Samples have the dataset's max_seq_len, {settings.max_seq_len}, not the top-level {max_seq_len}.",
            id="sequence-length-differs",
        )
    if settings.eos_token_id not in (None, tokenizer.eos_token_id):
        warn(
            f"The dataset's eos_token_id is {settings.eos_token_id}, but `{tokenizer.name}` ends a document with "
            f"{tokenizer.eos_token_id}, so `sequence_id` may not follow the documents.",
            id="eos-token-differs",
        )


def _require_same_on_all_ranks(dataset: TokenDataset) -> None:
    identities = dist.all_gather_object(dataset.identity) if dist.is_initialized() else [dataset.identity]
    if differing := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise ComposerExtError(
            f"Rank {differing[0]} has other data than rank 0.",
            f"Their copies of {', '.join(source.name for source in dataset.sources)}, tokenizers or seeds differ.",
            "Give every node the same files and settings.",
            id="ranks-data-differ",
        )
