"""The options of `fp8_monitor`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from composer_ext.core.validation import Section, any_case


def _batches(value: Any) -> str:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,11}) ?(ba)?", str(value))):
        raise ValueError(f"`{value}` is not a number of batches, such as 100ba.")
    return f"{match[1]}ba"


class MonitorOptions(Section):
    interval: Annotated[str | int, BeforeValidator(_batches)] = "100ba"
    """How many batches lie between two measurements."""
    on_nonfinite: Annotated[Literal["stop", "skip"], any_case("stop", "skip")] = "stop"
    """On a non-finite loss or gradient: stop the run, or skip that batch and go on in bf16."""
