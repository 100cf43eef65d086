"""The options of `adam_mini`. Nothing here imports torch."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from composer_ext.core.validation import Section
from composer_ext.errors import did_you_mean

_SPLITS = ("row", "whole", "element")


def _split(value: Any) -> str | int:
    if value in _SPLITS or (type(value) is int and value > 0):
        return value
    raise ValueError(f"`{value}` is neither a number of rows nor a kind of block. {did_you_mean(value, _SPLITS)}")


Beta = Annotated[float, Field(ge=0, lt=1)]
Partition = dict[str, Annotated[str | int, BeforeValidator(_split)]]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class AdamMiniOptions(Section):
    lr: Amount = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Annotated[Amount, Field(gt=0)] = 1e-8
    weight_decay: Amount = 0.1
    """Multiplied by the learning rate, as in torch's AdamW. Norms and biases never decay."""
    whole_v: bool = False
    """One block for all of a layer's V, which the method's authors advise for short runs."""
    partition: Partition | None = None
    """Globs on layer or parameter names, each with its blocks: row, whole, element, or a number of rows."""
    verbose: bool = False
    """Print the partition before the first step."""
