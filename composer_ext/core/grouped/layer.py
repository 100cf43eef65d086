"""One layer's experts: sort the tokens, two grouped matmuls around the activation, and the weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext.core.autocast import compute_dtype
from composer_ext.core.grouped.groups import Groups, combine, sort_into_groups, spread, tallied
from composer_ext.core.grouped.matmul import GroupedMatmul
from composer_ext.core.recompute.guard import witness

# The attribute by which the model's module finds its `GroupedExperts`.
ATTRIBUTE = "fp8_ckpt_experts"
Stage = Literal["up", "down"]


class Projection(NamedTuple):
    weights: Sequence[Tensor]
    """As a `GroupedMatmul` takes them."""
    biases: Tensor | None
    """One row for each expert."""


class GroupedExperts:
    """Holds no parameter and no module, so that all blocks share one compiled graph and FSDP can swap the weights.

    A subclass knows where one kind of model keeps its experts.
    """

    def __init__(self, count: int) -> None:
        self.count, self.matmul = count, GroupedMatmul()
        # While the monitor measures, this is shown each matmul's input and output.
        self.observe: Callable[[Stage, Tensor, Tensor, Groups], None] | None = None
        # Whether the model's own code gives an idle expert no gradient. If so, idle.py sets a tally for each step.
        self.skips_idle = False
        self.tally: Tensor | None = None

    def install(self, module: Any) -> None:
        """Have the model call `run`."""
        vars(module)[ATTRIBUTE] = self

    def projection(self, module: Any, stage: Stage) -> Projection:
        raise NotImplementedError

    def activate(self, module: Any, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def finish(self, module: Any, rows: Tensor, groups: Groups) -> Tensor:
        """What an expert does after its last matmul."""
        return rows

    def run(self, module: nn.Module, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`choices` and `weights` are the router's, with a row for each token."""
        groups = sort_into_groups(choices, self.count, self.matmul.tile)
        if self.tally is not None:
            weights = tallied(weights, self.tally, groups)
        if not torch.compiler.is_compiling():
            witness(tokens)
        rows = spread(tokens.to(compute_dtype(tokens)), groups)
        project = self._project if self.matmul.traceable else self._project_eagerly
        rows = self.activate(module, project(module, "up", rows, groups)).to(rows.dtype)
        rows = self.finish(module, project(module, "down", rows, groups), groups)
        return combine(rows, weights, groups).to(tokens.dtype)

    @torch.compiler.disable
    def _project_eagerly(self, module: nn.Module, stage: Stage, rows: Tensor, groups: Groups) -> Tensor:
        """The graph breaks here anyway. Dynamo would first trace and guard every weight of a list of experts."""
        return self._project(module, stage, rows, groups)

    def _project(self, module: nn.Module, stage: Stage, rows: Tensor, groups: Groups) -> Tensor:
        weights, biases = self.projection(module, stage)
        output = self.matmul(module, rows, weights, groups)
        if self.observe is not None:
            self.observe(stage, rows, output, groups)
        if biases is None:
            return output
        # A matmul picks each row's bias. Indexing would add up the biases' gradients in a varying order on a GPU.
        picks = groups.expert_of_row().unsqueeze(1) == torch.arange(self.count, device=rows.device)
        return torch.addmm(output, picks.to(output.dtype), biases.to(output.dtype))
