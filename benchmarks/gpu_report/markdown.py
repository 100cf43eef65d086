"""The report's two kinds of block."""

from collections.abc import Iterable, Sequence


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [columns, ["---"] * len(columns), *rows]
    return [*("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in cells), ""]


def fenced(text: str, language: str = "text") -> list[str]:
    return [f"````{language}", text.rstrip(), "````", ""]
