"""Composer's private names."""

from typing import Any

from composer import State


def set_precision_config(state: State, config: dict[str, Any] | None) -> None:
    """`State.precision_config` has no setter."""
    state._precision_config = config
