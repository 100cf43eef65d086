"""The sizes of FSDP's units, and of what stays on a rank for the whole run."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import nn

from composer_ext.planner.timeline import ROOT
from composer_ext.planner.workload import Workload


class Unit(NamedTuple):
    """Sizes are bytes on one rank."""

    name: str
    gathered: int
    gradients: int
    """Whole, as backward makes them."""
    last_gradient: int
    reduced: int
    """Whole, in the dtype of the reduction."""
    sharded_gradients: int
    reshards: bool
    gather_seconds: float
    scatter_seconds: float


class Weights:
    def __init__(self, job: Workload, gathered_in_fp8: Collection[str]) -> None:
        """`gathered_in_fp8` names the layers whose matrices are."""
        self._job, self._in_fp8 = job, gathered_in_fp8
        self.parameters = dict(job.model.named_parameters())
        self.sharded = sum(self._padded(p) // job.shards * p.element_size() for p in self.parameters.values())
        self.trainable = sum(parameter.nbytes for parameter in self.parameters.values() if parameter.requires_grad)

    def gradient(self, name: str) -> int:
        parameter, sharding = self.parameters[name], self._job.sharding
        return parameter.numel() * (sharding.gather_dtype.itemsize if sharding else parameter.element_size())

    def units(self, reshards: Mapping[str, bool], scope: str = ROOT) -> dict[str, Unit]:
        """The units that `reshards` names and the root, of the parameters in the module `scope`."""
        if self._job.sharding is None:
            return {}
        owned = defaultdict(list)
        for name, _ in self._job.model.get_submodule(scope).named_parameters(scope):
            owner = name
            while owner != ROOT and owner not in reshards:
                owner = owner.rpartition(".")[0]
            if name in self.parameters:
                owned[owner].append(name)
        return {owner: self._unit(owner, names, reshards.get(owner, False)) for owner, names in owned.items()}

    def _unit(self, unit: str, names: list[str], reshards: bool) -> Unit:
        sharding, seconds = self._job.sharding, self._job.hardware.collective_seconds
        assert sharding is not None
        trained = [name for name in names if self.parameters[name].requires_grad]
        counts = {name: self._padded(self.parameters[name]) for name in names}
        gathered = sum(count * self._gathered_size(name) for name, count in counts.items())
        reduced = sum(counts[name] for name in trained) * sharding.reduce_dtype.itemsize
        return Unit(
            unit,
            gathered,
            gradients=sum(map(self.gradient, trained)),
            last_gradient=sum(map(self.gradient, trained[-1:])),
            reduced=reduced,
            sharded_gradients=sum(counts[n] // sharding.shards * self.parameters[n].element_size() for n in trained),
            reshards=reshards and sharding.shards > 1,
            gather_seconds=seconds(gathered, sharding.shards),
            # Replicas average their shards with an all-reduce, which is a scatter and a gather.
            scatter_seconds=seconds(reduced, sharding.shards)
            + 2 * seconds(reduced // sharding.shards, sharding.replicas),
        )

    def _gathered_size(self, name: str) -> int:
        layer, _, attribute = name.rpartition(".")
        assert self._job.sharding is not None
        return 1 if attribute == "weight" and layer in self._in_fp8 else self._job.sharding.gather_dtype.itemsize

    def _padded(self, parameter: nn.Parameter) -> int:
        """FSDP gives every rank the same number of rows."""
        rows = len(parameter) if parameter.dim() else 1
        return parameter.numel() + (-rows % self._job.shards) * (parameter.numel() // max(rows, 1))
