"""`reader: streaming`: mosaicml-streaming's own dataset orders the samples, and divides the shards among nodes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

from composer.utils import dist
from torch.utils.data import DataLoader, IterableDataset

from composer_ext.compat.streaming import RankStreamingDataset
from composer_ext.errors import ComposerExtError, first_line
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.data import STREAMING_KEYS, DatasetConfig
from composer_ext.train.data.batches import STATE_VERSION, require_ids_in_vocabulary, samples_done
from composer_ext.train.data.collate import Batch, collate
from composer_ext.train.data.corpus import digest
from composer_ext.train.data.mds import MDSSource
from composer_ext.train.data.shards import explained
from composer_ext.train.data.source import Sample, Source

_CLEAN_UP = "python -c 'from streaming.base.util import clean_stale_shared_memory as clean; clean()'"
# Keys that change when samples are fetched, and not their order.
_FETCHING_KEYS = ("predownload", "cache_limit", "num_canonical_nodes")


class StreamedSamples(IterableDataset):
    """Streaming's rows as samples, and the position in them that a checkpoint keeps."""

    def __init__(
        self,
        sources: Sequence[Source],
        settings: DatasetConfig,
        seed: int,
        batch_size: int,
        vocab_size: int,
        ranks: RankLayout,
    ) -> None:
        self.sources, self._vocab_size = [_require_mds(source) for source in sources], vocab_size
        keys = {*STREAMING_KEYS, "epoch_size", "cache_limit", "shuffle", "sampling_method", "batching_method"}
        keys |= {"shuffle_block_size"} & settings.model_fields_set  # Streaming's default depends on the nodes.
        keywords: dict[str, Any] = dict(sorted(settings.model_dump(include=keys, exclude_none=True).items()))
        keywords["shuffle_seed"] = seed
        weights = [stream.model_dump(include={"proportion", "repeat", "choose"}) for stream in settings.sources]
        ordering = {key: value for key, value in keywords.items() if key not in _FETCHING_KEYS}
        self.identity = digest([[source.identity for source in sources], weights, ordering])

        # Ranks that split a sequence read the same samples, so each such group counts as one rank.
        ranks_per_node, left_over = divmod(dist.get_local_world_size(), ranks.context_parallel_size)
        ranks_per_node = 1 if left_over else ranks_per_node
        nodes = ranks.data_parallel_size // ranks_per_node
        keywords.setdefault("num_canonical_nodes", nodes * (64 if settings.shuffle_algo in ("py1s", "py2s") else 1))
        streams = [source.shards.stream(**weight) for source, weight in zip(self.sources, weights, strict=True)]
        try:
            self._rows: Any = RankStreamingDataset(streams=streams, batch_size=batch_size, **keywords)
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise ComposerExtError(
                "mosaicml-streaming can't set up the dataset.",
                first_line(error),
                "Correct the setting. If a killed job left shared memory behind, and no other job on the node uses "
                f"Streaming, run: {_CLEAN_UP}",
                id="streaming-setup",
            ) from None
        self._rows.take_share(nodes, ranks_per_node, ranks.data_parallel_rank)
        self._first_nodes = nodes
        self.next_epoch, self.resume_at, self._resuming = 0, 0, False

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        return len(self._rows)

    def __iter__(self) -> Iterator[Sample | ComposerExtError]:
        """A worker would turn our error into a traceback, so it travels in a sample's place."""
        try:
            with explained("A shard", ", ".join(source.name for source in self.sources)):
                for stream, row in self._rows:
                    sample = self.sources[stream].sample_of(row)
                    require_ids_in_vocabulary(sample, self._vocab_size, self.sources[stream].name)
                    yield sample
            return
        except ComposerExtError as error:
            failure = error
        finally:
            self._rows.stop_threads()
        yield from repeat(failure)  # Enough to fill a batch, since a smaller one may be dropped.

    def start_epoch(self, is_over: bool) -> None:
        """Streaming counts the epochs itself, so it is told the position only after a resume."""
        if self._resuming and not is_over:
            self._rows.load_state_dict(self._position(self.next_epoch) | {"sample_in_epoch": self.resume_at})
            self._resuming = False
        self.next_epoch, self.resume_at = self.next_epoch + 1, 0

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """Streaming's own state would repeat an epoch's order after a checkpoint between two epochs."""
        under_way = num_samples > 0 and not self.resume_at
        position = self._position(self.next_epoch - under_way)
        state = {"version": STATE_VERSION, "sample_in_epoch": num_samples, "identity": self.identity}
        return state | {"streaming": position}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self.resume_at, self._resuming = samples_done(state, self.identity), True
        if position := (state or {}).get("streaming"):
            self.next_epoch, self._first_nodes = position["epoch"], position["initial_physical_nodes"]
            # With these, the order is the same on another number of nodes.
            self._rows.num_canonical_nodes = position["num_canonical_nodes"]
            self._rows.initial_physical_nodes = self._first_nodes

    def _position(self, epoch: int) -> dict[str, int]:
        return {
            "epoch": epoch,
            "num_canonical_nodes": self._rows.num_canonical_nodes,
            "initial_physical_nodes": self._first_nodes,
            "shuffle_seed": self._rows.shuffle_seed,
        }


class StreamingLoader(DataLoader):
    dataset: StreamedSamples
    batch_size: int

    def __init__(self, dataset: StreamedSamples, size: int, data_ranks: int, subset: int, **keywords: Any) -> None:
        super().__init__(dataset, size, collate_fn=_collate, **keywords)
        self._data_ranks, self._subset = data_ranks, subset

    def __iter__(self) -> Iterator[Batch | ComposerExtError]:  # type: ignore[override]
        done = self.dataset.resume_at // self._data_ranks
        samples = len(self.dataset) if self._subset < 0 else min(len(self.dataset), self._subset * self.batch_size)
        whole, rest = divmod(max(samples - done, 0), self.batch_size)
        batches = whole + (rest > 0 and not self.drop_last)
        self.dataset.start_epoch(is_over=not batches)
        return islice(super().__iter__(), batches) if batches else iter(())


def _collate(samples: list[Any]) -> Batch | ComposerExtError:
    return samples[-1] if isinstance(samples[-1], ComposerExtError) else collate(samples)


def _require_mds(source: Source) -> MDSSource:
    if not isinstance(source, MDSSource):
        raise ComposerExtError(
            f"`reader: streaming` can't read {source.name}.",
            "It reads only MDS shards.",
            "Remove the dataset's `reader`, or convert the data.",
            id="streaming-setup",
        )
    return source
