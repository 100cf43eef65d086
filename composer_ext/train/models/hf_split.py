"""Rotary embeddings under context parallelism: some depend on the whole row, and not on one token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class WholeRowRotary:
    """`dynamic` and `longrope` choose their frequencies by the last position, which only one rank holds.

    So while `last_position` is set, the model's rotary embeddings get it as one more column, which is then dropped.
    """

    def __init__(self, model: nn.Module) -> None:
        self.last_position: Tensor | None = None
        for module in model.modules():
            if hasattr(module, "rope_type"):
                module.register_forward_pre_hook(self._add_column, with_kwargs=True)
                module.register_forward_hook(self._drop_column)

    def _add_column(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.last_position is None:
            return None
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.cat((positions, self.last_position.expand(len(positions), 1)), 1)
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer}
        return (args[0], longer, *args[2:]), kwargs

    def _drop_column(self, module: nn.Module, args: Any, tables: Sequence[Tensor]) -> Any:
        return None if self.last_position is None else tuple(table[:, :-1] for table in tables)
