"""How a job's ranks share the data and the model. Nothing here imports torch."""

from dataclasses import dataclass

from composer_ext.errors import ComposerExtError
from composer_ext.parallel.fsdp_options import FSDPSettings


@dataclass(frozen=True)
class RankLayout:
    """A grid of replicas of the model × ranks that share each replica. Neighbouring ranks share one."""

    replicas: int = 1
    shards: int = 1
    rank: int = 0
    fsdp: FSDPSettings | None = None
    """None where the model does not go through FSDP: on one device, and under DDP."""
    context_parallel_size: int = 1
    """How many neighbouring ranks split each sequence between them."""

    @classmethod
    def of(
        cls,
        fsdp: FSDPSettings | None,
        world_size: int,
        ranks_per_node: int,
        rank: int = 0,
        context_parallel_size: int = 1,
    ) -> "RankLayout":
        if world_size % context_parallel_size:
            raise ComposerExtError(
                f"cp_config.context_parallel_degree: {context_parallel_size} does not fit this job.",
                f"Groups of {context_parallel_size} ranks split each sequence, and the world size is {world_size}.",
                f"Run on a multiple of {context_parallel_size} ranks, or set cp_config=null.",
                id="context-parallel-degree",
            )
        if fsdp is None or not fsdp.applies(world_size):
            return cls(world_size, 1, rank, None, context_parallel_size)
        return cls(*fsdp.degrees(world_size, ranks_per_node), rank, fsdp, context_parallel_size)

    @property
    def world_size(self) -> int:
        return self.replicas * self.shards

    @property
    def data_parallel_size(self) -> int:
        """How many parts a batch is split into."""
        return self.world_size // self.context_parallel_size

    @property
    def data_parallel_rank(self) -> int:
        """Which of those parts this rank takes."""
        return self.rank // self.context_parallel_size

    @property
    def context_parallel_rank(self) -> int:
        """Which part of each sequence this rank takes."""
        return self.rank % self.context_parallel_size

    @property
    def ranks_in_a_collective(self) -> int:
        return self.shards if self.shards > 1 else self.world_size
