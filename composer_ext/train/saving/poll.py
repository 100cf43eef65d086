"""A number that the ranks agree on between two batches, with no wait for the GPU."""

import torch
from composer import Event, State
from composer.utils import dist

from composer_ext.compat.composer import device_type_of

# Between one of the first and the next of the second, Composer waits for the GPU anyway, to learn whether any rank's
# loader has run out. tests/train/saving/test_preemption.py checks that.
ASKING = (Event.BEFORE_DATALOADER, Event.EVAL_START, Event.EVAL_BATCH_END)
ANSWERED = (Event.AFTER_DATALOADER, Event.EVAL_BATCH_START)


class Poll:
    """Every rank calls `ask` at an event of `ASKING`, and reads `largest` at one of `ANSWERED`."""

    def __init__(self) -> None:
        self._on_host: torch.Tensor | int = 0

    def ask(self, state: State, own: int) -> None:
        if dist.get_world_size() == 1:
            self._on_host = own
            return
        # Filled on the device, since a copy from the host would wait for it.
        number = torch.full((), own, dtype=torch.int32, device=device_type_of(state.device))
        dist.all_reduce(number, "MAX")
        self._on_host = number.to("cpu", non_blocking=True)

    @property
    def largest(self) -> int:
        return int(self._on_host)
