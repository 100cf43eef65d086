"""Give a model that was built on the meta device its initial values, whether it is sharded or whole."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from composer_ext.errors import ComposerExtError


@torch.no_grad()
def materialize(model: nn.Module, tensors: Iterable[tuple[str, Tensor]], device_type: str) -> None:
    """Allocate this rank's tensors, and copy its part out of each whole tensor as that comes. Ties hold."""
    targets = _allocate(model, device_type)
    unfilled = {id(target): name for name, target in targets.items()}
    for name, whole in tensors:
        target = targets[name]
        unfilled.pop(id(target), None)
        if isinstance(target, DTensor):
            shards, local = target.device_mesh.get_group(target.placements.index(Shard(0))), target.to_local()
            start = shards.rank() * -(-len(whole) // shards.size())
            local.copy_(whole[start : start + len(local)])
        else:
            target.copy_(whole)
        del whole  # Otherwise it would be held while the next is made.
    if unfilled:
        raise ComposerExtError(
            "The model can't be built on the meta device.",
            f"It gave no initial value for {', '.join(unfilled.values())}.",
            "Set `model.init_device: cpu`.",
            id="meta-init",
        )


def _allocate(model: nn.Module, device_type: str) -> dict[str, Tensor]:
    first_names: dict[int, str] = {}
    tied_to = {name: first_names.setdefault(id(tensor), name) for name, tensor in _named_tensors(model).items()}
    model.to_empty(device=device_type)
    # `to_empty` gives each owner of a tied tensor a copy of its own, unless the tensor is sharded.
    allocated = _named_tensors(model)
    for name, first in tied_to.items():
        if allocated[name] is not allocated[first]:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, allocated[first])
    return _named_tensors(model)


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
