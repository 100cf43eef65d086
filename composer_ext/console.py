"""Printing. Markup is off throughout, so that a name or path with brackets is printed as it is."""

import os
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def console(*, stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 120
    return result


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Empty column names give a table with no header."""
    result = Table(
        *(Column(Text(name), overflow="fold") for name in columns),
        title=Text(title, style="bold"),
        title_justify="left",
        show_header=any(columns),
        box=box.ROUNDED,
    )
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def notice(message: str | Table) -> None:
    """Tell the user once a job: on rank 0, and on stderr so that `--json` output stays clean."""
    if os.environ.get("RANK", "0") == "0":
        console(stderr=True).print(message, soft_wrap=isinstance(message, str))
