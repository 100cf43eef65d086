"""The tensors on which FSDP collects a parameter's gradient before it reduces it. Neither FSDP has a public way there.

torch 2.16's `set_reduce_scatter_unused_params` would spare FSDP2's half, but it can't say which parameters were unused.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


class UnitParameter:
    """One parameter of an FSDP2 unit."""

    def __init__(self, group: Any, fsdp_param: Any) -> None:
        self._group, self._fsdp_param = group, fsdp_param

    @property
    def sharded(self) -> Tensor:
        return self._fsdp_param.sharded_param

    @property
    def gathered(self) -> Tensor:
        """Only after the unit's first forward. It stays the same tensor, with or without its storage."""
        return self._fsdp_param._unsharded_param

    @property
    def gradient_is_taken(self) -> bool:
        """Whether FSDP is done with the unit in this backward."""
        return self._group._training_state is TrainingState.POST_BACKWARD


def unit_parameters(unit: Any) -> list[UnitParameter]:
    """Without those of the units inside it."""
    state = unit._get_fsdp_state()
    # Later releases allow several groups to a unit.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [UnitParameter(group, fsdp_param) for group in groups if group for fsdp_param in group.fsdp_params]


def reduce_scatter_by_sum(unit: Any) -> None:
    """For a unit that has one shard. Before 2.29.7, NCCL's mean over one rank can leave its last values unwritten."""
    if hasattr(unit, "set_force_sum_reduction_for_comms"):
        unit.set_force_sum_reduction_for_comms(True)
    elif group := unit._get_fsdp_state()._fsdp_param_group:  # torch 2.7 has no public way to choose the sum.
        assert group.reduce_scatter_reduce_op is None
        group.reduce_scatter_reduce_op = torch.distributed.ReduceOp.SUM


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    """The dtype that `grad` must have. Later releases let it differ from the parameter's."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def call_when_backward_ends(function: Callable[[], None]) -> None:
    """Only during a backward. FSDP2 reduces its last units in such a call, and they run in the order of queueing."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


class FlatPart(NamedTuple):
    """One weight within an FSDP1 unit's flat parameter. During a forward, the owner's attribute is a view of it."""

    owner: nn.Module
    attribute: str
    name: str
    parameter: Tensor
    """What the optimizer holds: the original under `use_orig_params`, and else the whole flat parameter."""
    is_original: bool


def flat_parts(wrapper: Any) -> Iterator[FlatPart]:
    if wrapper._handle is None:
        return
    flat = wrapper._handle.flat_param
    for index, (attribute, owner, _) in enumerate(flat._param_infos):
        is_original = flat._params is not None
        yield FlatPart(owner, attribute, flat._fqns[index], flat._params[index] if is_original else flat, is_original)
