"""mosaicml-streaming's dataset, with what it offers no public way to do. Importing this needs the `streaming` extra."""

from math import ceil
from typing import Any

from streaming import StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.world import World


class RankStreamingDataset(StreamingDataset):
    def take_share(self, nodes: int, ranks_per_node: int, rank: int) -> None:
        """Read as `rank` of such a job.

        The public `replication` lowers the number of nodes, not of ranks on each. Shards are divided among nodes, so
        several real ones would then download the same.
        """
        del self._parallel_rank_world  # If the name ever changes, this raises.
        self._parallel_rank_world = World(nodes, ranks_per_node, 1, rank)
        self.length = ceil(self.epoch_size / (nodes * ranks_per_node))

    def get_item(self, sample_id: int, retry: int = 7) -> tuple[int, Any]:
        """The row, after the number of its stream."""
        shard, _ = self.spanner[sample_id]
        return int(self.stream_per_shard[shard]), super().get_item(sample_id, retry)

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """After a failure in a background thread, Streaming ends the epoch in silence and other workers wait for ever.

        So the shard is marked as present. Whoever reads it then finds no file, tries again and gets the error.
        """
        try:
            super().prepare_shard(shard_id, blocking)
        except Exception:
            stream = self.streams[self.stream_per_shard[shard_id]]
            if stream.remote:
                self.shards[shard_id].evict()  # A download with the wrong checksum is left in place.
            self._shard_states[shard_id] = _ShardState.LOCAL
            if blocking:
                raise

    def stop_threads(self) -> None:
        """Those of an unfinished epoch poll for ever, and keep the process from ending."""
        if "_iterator" in vars(self):
            self._iterator.exit()
