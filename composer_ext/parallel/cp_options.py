"""The YAML's `cp_config` section, and the degrees that a run allows. Nothing here imports torch."""

from math import gcd

from pydantic import PositiveInt

from composer_ext.core.validation import Section
from composer_ext.errors import ComposerExtError


class CPSettings(Section):
    context_parallel_degree: PositiveInt = 1
    """How many neighbouring ranks split each sequence. It must divide the heads, max_seq_len and the world size."""


def allowed_degrees(heads: int, sequence_length: int, world_size: int) -> list[int]:
    """In rising order, from 1. Key-value heads set no limit: they are repeated until every rank has a whole one."""
    common = gcd(heads, sequence_length, world_size)
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def require_degree(degree: int, heads: int, sequence_length: int) -> None:
    """`RankLayout.of` checks the world size."""
    if heads % degree:
        cause = f"Each rank attends with an equal share of the heads, and the model has {heads}."
    elif sequence_length % degree:
        cause = f"Each rank takes an equal share of the tokens, and max_seq_len is {sequence_length:,}."
    else:
        return
    possible = ", ".join(map(str, allowed_degrees(heads, sequence_length, world_size=heads)))
    raise ComposerExtError(
        f"cp_config.context_parallel_degree: {degree} does not fit this model.",
        cause,
        f"Choose a degree that divides both the heads and max_seq_len: {possible}.",
        id="context-parallel-degree",
    )
