"""The version data in compatibility.toml, and the releases that it picks. The installer imports this too."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

TE, FLASH = "transformer-engine", "flash-attn"


@cache
def data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def release(version: object) -> tuple[int, int, int]:
    """The first three numbers, so that a source build such as 2.4.0.dev0+1a2b counts as 2.4.0."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", str(version))
    major, minor, patch, *_ = [*map(int, numbers[0].split(".") if numbers else ()), 0, 0, 0]
    return major, minor, patch


def series(version: object) -> tuple[int, int]:
    return release(version)[:2]


def before(version: object, other: str) -> bool:
    return series(version) < series(other)


def row_for(rows: Mapping[str, T], version: object) -> T:
    """The row of a `*_since` table that holds for `version`."""
    return rows[max((since for since in rows if not before(version, since)), key=series, default=next(iter(rows)))]


def fitting(package: str, torch: object) -> str:
    """The requirement on `package` that the installer uses beside this torch."""
    return package + row_for(data()["for_torch_since"][package], torch).format(patch=release(torch)[2])


def cublas_13(versions: Mapping[str, str], cuda: str | None) -> str | None:
    """The release of CUDA 13's cuBLAS wheel, if torch loads that one."""
    return versions.get("nvidia-cublas") if series(cuda)[0] == 13 else None


def lacks_cublas_symbol(te: object, cublas: object | None) -> bool:
    """Whether this TE's core wheel refers to a function that this cuBLAS does not have."""
    gap = data()["te"]["cublas_gap"]
    in_gap = series(gap["cublas_since"]) <= series(cublas) < series(gap["cublas_fixed"])
    return in_gap and not before(te, gap["te_since"])


def loads_with_cublas(te: object, cublas: object | None) -> bool:
    return not lacks_cublas_symbol(te, cublas) or series(te) in map(series, data()["te"]["cublas_gap"]["te_that_loads"])


def fitting_te(versions: Mapping[str, str], cuda: str | None) -> str:
    """The newest TE that works with the installed CUDA wheels. Without those, the one that asks least."""
    known, cudnn, cublas = data()["te"], versions.get(f"nvidia-cudnn-cu{series(cuda)[0]}"), cublas_13(versions, cuda)
    for te in known["releases"]:
        if not before(cudnn, row_for(known["cudnn_since"], te)) and loads_with_cublas(te, cublas):
            return te
    return known["releases"][-1]


def fitting_flash(te: object | None) -> str:
    """The newest flash-attn that this TE accepts, if the models here can use that one."""
    newest = data()["suggested"][FLASH]
    if te is None:
        return newest
    ceiling = row_for(data()["te"]["flash_since"], te)[1].lstrip("<=")
    return newest if before(ceiling, data()["flash"]["oldest"]) else min(newest, ceiling, key=release)
