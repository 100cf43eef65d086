"""The version data in compatibility.toml."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

T = TypeVar("T")


@cache
def data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def series(version: Version | str) -> tuple[int, int]:
    """Major and minor number, so that a source build such as 2.4.0.dev0+1a2b counts as 2.4."""
    parsed = Version(str(version))
    return parsed.major, parsed.minor


def before(version: Version | str, other: str) -> bool:
    return series(version) < series(other)


def row_for(rows: Mapping[str, T], version: Version | str) -> T:
    """The row of a `*_since` table that holds for `version`."""
    return rows[max((since for since in rows if not before(version, since)), key=series, default=next(iter(rows)))]
