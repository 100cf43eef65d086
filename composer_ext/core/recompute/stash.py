"""Hold a tensor from forward to backward, on its device or in host memory."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from composer_ext.compat.autograd import write_count
from composer_ext.core.recompute.offload import Group, Movable
from composer_ext.errors import ComposerExtError


class Stashed:
    def __init__(self, tensor: Tensor, offload: Group | None = None) -> None:
        """With a group, it goes to the host when the group does."""
        self._requires_grad = tensor.requires_grad
        self._held = Movable(tensor.detach())
        self._group = offload if type(tensor) is Tensor and tensor.numel() else None
        if self._group:
            self._group.add(self._held)

    def get(self) -> Tensor:
        if self._group:
            self._group.recall()
        if self._held.changed:
            raise _changed_in_place()
        return self._held.tensor.detach().requires_grad_(self._requires_grad)


def offloading(group: Group, moves: Callable[[Tensor], bool]) -> saved_tensors_hooks:
    """A context in which what autograd saves goes to the host, if `moves` says so."""
    return saved_tensors_hooks(lambda tensor: Stashed(tensor, group if moves(tensor) else None), Stashed.get)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [write_count(tensor) for tensor in tensors]


def require_unchanged(tensors: Sequence[Tensor], before: list[int]) -> None:
    if versions(tensors) != before:
        raise _changed_in_place()


def _changed_in_place() -> ComposerExtError:
    return ComposerExtError(
        "The input of a checkpointed module was changed in place, so its recompute would differ.",
        "The model writes to that tensor, as `x += y` does, between the module's start and backward.",
        "Write `x = x + y` there, or checkpoint other modules with `checkpoint.targets`.",
        id="input-changed-in-place",
    )
