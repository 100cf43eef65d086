"""How a run is divided among ranks and microbatches, which a Trainer does not yet know at INIT."""

from dataclasses import dataclass
from math import ceil

from composer_ext.parallel.layout import RankLayout


@dataclass(frozen=True)
class RunContext:
    ranks: RankLayout
    precision: str
    device_batch_size: int
    microbatch_size: int
    sequence_length: int
    marks_documents: bool
    """Whether batches carry a `sequence_id`."""

    @property
    def microbatches(self) -> int:
        """In one step."""
        return ceil(self.device_batch_size / self.microbatch_size)
