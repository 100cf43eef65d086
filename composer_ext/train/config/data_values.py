"""How the values in the data sections may be written: paths, globs, counts and sizes. Nothing here imports torch."""

import glob
import re
from collections.abc import Mapping
from decimal import Decimal
from os import fsencode
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from composer_ext.core.sizes import parse_size
from composer_ext.core.validation import checked_by

_COLUMN_SETS = ({"prompt", "response"}, {"messages"}, {"messages", "tools"}, {"input_ids", "labels"})


def glob_matches(pattern: str) -> list[str]:
    """The files that a `local` with wildcards stands for, in the same order on every machine."""
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207  Path.glob takes no absolute pattern.
    return [str(path) for path in sorted(set(map(Path, found))) if path.is_file()]


def _count(value: Any) -> Any:
    """Streaming's way to write a count: 100k, 1.5m, 2b."""
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmb])", value.lower())):
        return int(Decimal(match[1]) * 1000 ** ("kmb".index(match[2]) + 1))
    return value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _name(value: Any) -> Any:
    """YAML reads a folder called 2024 as a number, and an empty variable as an empty string."""
    return str(value) if type(value) is int else None if value == "" else value


def _possible_path(value: str | None) -> str | None:
    """Refuses what no file could be called, for which pathlib would raise."""
    if value is None or "://" in value:
        return value
    if "\0" in value or len(fsencode(value)) > 4000 or any(len(fsencode(part)) > 255 for part in value.split("/")):
        raise ValueError("This is not a path: it is too long, or has a NUL.")
    if value.startswith("~") and expanduser(value) == value:  # noqa: PTH111  Path.expanduser would raise.
        raise ValueError(f"There is no home folder for `{value.split('/')[0]}`. Your own is ~/.")
    return value


def _columns(value: Any) -> Any:
    if value is not None and not (isinstance(value, Mapping) and set(value) in _COLUMN_SETS):
        raise ValueError(
            "A config never runs code here, so this names columns: {prompt: question, response: answer}, "
            "{messages: chat} or {input_ids: ids, labels: targets}."
        )
    return value


def _target_prompts(value: Any) -> str:
    text = re.sub(r"\s", "", str(value).lower())  # Null becomes `none`.
    if not re.fullmatch(r"none|all|length>=[1-9][0-9]{0,8}", text):
        raise ValueError(f"Expected `none`, `all` or `length>=N`, got {value!r}.")
    return text


def _packing_ratio(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if value is not None and not (type(value) in (int, float) and 1 <= value <= 2**30):
        raise ValueError(f"Expected `auto`, or a number of examples from 1 up, got {value!r}.")
    return value


Name = Annotated[str | None, BeforeValidator(_name), AfterValidator(_possible_path)]
Count = Annotated[int, Field(gt=0, le=10**15), BeforeValidator(_count)]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
# The system's calls take a wait as 32 bits of milliseconds.
Seconds = Annotated[float, Field(le=2e6)]
GivenName = Annotated[str, AfterValidator(_possible_path)]
Columns = Annotated[dict[str, str] | None, BeforeValidator(_columns)]
Size = Annotated[PositiveInt, checked_by(_size)]
TargetPrompts = Annotated[str, BeforeValidator(_target_prompts)]
PackingRatio = Annotated[float | Literal["auto"] | None, BeforeValidator(_packing_ratio)]
