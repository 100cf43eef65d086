"""Rotary embeddings that depend on a batch's length, which neither padding nor a split among ranks may change."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class WholeRowRotary:
    """`dynamic` and `longrope` choose their frequencies by the last position that they are given.

    So while `last_position` is set, they get none beyond it. They also get it as one more column, which is then
    dropped, because only one of the ranks that split a row holds it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.last_position: Tensor | None = None
        # In transformers 5, `rope_type` may be a dict with a type for each kind of layer.
        rotaries = [it for it in model.modules() if re.search("dynamic|longrope", str(getattr(it, "rope_type", "")))]
        self.depends_on_length = bool(rotaries)
        for module in rotaries:
            module.register_forward_pre_hook(self._add_column, with_kwargs=True)
            module.register_forward_hook(self._drop_column)

    def _add_column(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.last_position is None:
            return None
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.cat((positions.minimum(self.last_position), self.last_position.expand(len(positions), 1)), 1)
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer}
        return (args[0], longer, *args[2:]), kwargs

    def _drop_column(self, module: nn.Module, args: Any, tables: Sequence[Tensor]) -> Any:
        return None if self.last_position is None else tuple(table[:, :-1] for table in tables)
