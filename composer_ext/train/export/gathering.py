"""Rank 0 reads a sharded model's tensors one at a time, in any order, and the other ranks send their parts."""

from collections.abc import Callable, Mapping
from functools import partial

from composer.utils import dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.errors import ComposerExtError
from composer_ext.train.saving.ranks import from_first_rank


def on_first_rank(tensors: Mapping[str, Tensor], work: Callable[[dict[str, Reader]], None]) -> None:
    """Every rank calls this. Rank 0 runs `work` with a reader for each tensor, and all ranks share its failure."""

    def read(name: str) -> Tensor:
        # Also for a tensor that rank 0 has whole, so that the others never wait as long as their timeout.
        _announce(name)
        return _whole(tensors[name]).cpu()

    def lead() -> None:
        try:
            work({name: partial(read, name) for name in tensors})
        except ComposerExtError:
            _announce(None)
            raise
        _announce(None)

    if dist.get_global_rank() > 0:
        while name := _announce(None):
            _whole(tensors[name])
    from_first_rank(lead)


def _announce(name: str | None) -> str | None:
    """Rank 0's `name`."""
    message = [name]
    dist.broadcast_object_list(message)
    return message[0]


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
