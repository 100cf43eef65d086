"""A loader's settings become a Composer DataSpec."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise, product
from math import ceil
from typing import Any

import torch
from composer.core import DataSpec
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_ext.errors import ComposerExtError, warn
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.data import BUILTIN, FINETUNING, STREAMING_KEYS, DatasetConfig, LoaderConfig
from composer_ext.train.data.batches import RankSampler, TokenDataset, raise_if_failed
from composer_ext.train.data.collate import count_tokens, with_sequence_id
from composer_ext.train.data.order import Order
from composer_ext.train.data.shards import DiskLimit
from composer_ext.train.data.source import Source
from composer_ext.train.data.sources import build_source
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
    model_needs_sequence_id: bool = False,
) -> DataSpec:
    """Every rank must call this.

    Composer counts `train_subset_num_batches` from where a run resumed, so the loader ends the epoch itself.
    A model that needs `sequence_id` and gets none looks for end-of-text tokens, which would cut a chat at every turn.
    """
    settings, data_ranks = config.dataset, ranks.data_parallel_size
    # Streaming pads an epoch with repeated samples, which would count in an evaluation's loss.
    streams = train and settings.reader == "streaming"
    _warn_of_settings(settings, tokenizer, max_seq_len, streams)
    length = settings.max_seq_len or max_seq_len
    drop_last = train if config.drop_last is None else config.drop_last
    limit = DiskLimit(settings.cache_limit) if settings.cache_limit and not streams else None
    try:
        sources = [build_source(it, config, tokenizer, length, vocab_size, train, limit) for it in settings.sources]
    except OSError as error:
        raise ComposerExtError(
            f"{error.filename} can't be read.", f"{error.strerror}.", "Mend or remove it.", id="data-unreadable"
        ) from None
    if limit:
        limit.require_room(settings.shuffle_block_size if settings.shuffle and config.name == "text" else 0)

    batch_size = device_batch_size * data_ranks
    needed = batch_size if drop_last else data_ranks if train else 1
    counts = _counts(settings, [len(source) for source in sources])
    if sum(counts) < needed and settings.local == BUILTIN and not settings.epoch_size:
        counts = [counts[0] * ceil(batch_size * (_BUILTIN_EPOCH_BATCHES if train else 1) / counts[0])]
    if sum(counts) < needed:
        raise ComposerExtError(
            f"There is less than one batch of data in {', '.join(source.name for source in sources)}.",
            f"An epoch has {sum(counts):,} samples of {length:,} tokens, and a batch takes {batch_size:,}.",
            f"Add data, or lower {'global_train_batch_size' if train else 'device_eval_batch_size'}"
            f"{' or max_seq_len' if config.name == 'text' or settings.packs else ''}.",
            id="data-too-small",
        )
    _require_within_limits(settings, sources, counts, device_batch_size * length)
    _warn_of_unused_streams(settings, sources, counts)
    seed = seed if settings.shuffle_seed is None else settings.shuffle_seed
    keywords = {
        "drop_last": drop_last,
        "pin_memory": config.pin_memory and torch.cuda.is_available(),
        # Without a generator of its own, each new iterator draws from the global one, which dropout uses.
        "generator": torch.Generator(),
        # Streaming's threads must run in a worker: in this process, they would keep it from ending after an error.
        **_workers(config, max(config.num_workers, 1 if streams else 0)),
    }
    loader: DataLoader
    if streams:
        from composer_ext.train.data.streaming import StreamedSamples, StreamingLoader

        samples = StreamedSamples(sources, settings, seed, device_batch_size, vocab_size, ranks)
        _require_same_on_all_ranks(samples.identity, sources)
        loader = StreamingLoader(samples, device_batch_size, data_ranks, subset_batches, **keywords)
    else:
        shard_sizes, same_choice = [source.shard_sizes for source in sources], settings.sampling_method == "fixed"
        order = Order(shard_sizes, counts, seed, settings.shuffle, settings.shuffle_block_size, same_choice)
        dataset = TokenDataset(sources, order, vocab_size)
        _require_same_on_all_ranks(dataset.identity, sources)
        sampler = RankSampler(dataset, data_ranks, ranks.data_parallel_rank, train, max(subset_batches, 0) * batch_size)
        finish = with_sequence_id if model_needs_sequence_id and config.name == FINETUNING else lambda batch: batch
        loader = DataLoader(dataset, device_batch_size, sampler=sampler, collate_fn=finish, **keywords)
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


def _workers(config: LoaderConfig, count: int) -> dict[str, Any]:
    if not count:
        return {}
    keywords = config.model_dump(include={"prefetch_factor", "persistent_workers", "timeout"})
    # Forked workers inherit the open cache file, and so keep their tokens if another job replaces it.
    return keywords | {"num_workers": count, "multiprocessing_context": "fork"}


def _warn_of_settings(settings: DatasetConfig, tokenizer: Tokenizer, max_seq_len: int, streams: bool) -> None:
    if not streams and (unused := sorted({"reader", "batching_method", *STREAMING_KEYS} & settings.changed)):
        warn(
            f"The dataset's {', '.join(unused)} had no effect: only a train loader with `reader: streaming` uses that.",
            id="key-unused",
        )
    if unused := sorted({"allow_pad_trimming", "pad_to_longest", "max_leftover_bins_to_keep"} & settings.changed):
        warn(
            f"The dataset's {', '.join(unused)} had no effect: every sample has max_seq_len tokens, and packing "
            "leaves no example over.",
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


def _require_same_on_all_ranks(own: str, sources: Sequence[Source]) -> None:
    identities = dist.all_gather_object(own) if dist.is_initialized() else [own]
    if differing := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise ComposerExtError(
            f"Rank {differing[0]} has other data than rank 0.",
            f"Their copies of {', '.join(source.name for source in sources)}, tokenizers or seeds differ.",
            "Give every node the same files and settings.",
            id="ranks-data-differ",
        )
