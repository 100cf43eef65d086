"""The arguments that commands share."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from composer_ext.errors import UsageError, missing_extra

Yaml = Annotated[
    str, typer.Argument(metavar="YAML", help="A YAML file, or the name of a shipped one, such as quickstart or mpt-3b.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings that replace the file's, such as optimizer.lr=1e-4."),
]


def plot_file(asked: Path) -> Path:
    """Where `--plot` will write, checked before the long work starts."""
    if not find_spec("matplotlib"):
        raise missing_extra("The plot", "matplotlib", "plot")
    path = asked.expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        cause = "Its name does not end in .png, .svg or .pdf."
    elif path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        cause = "Its folder does not exist or is read-only, or it is a folder itself."
    else:
        return path
    raise UsageError(f"The plot can't be written to {path}.", cause, "Give --plot another file.", id="plot-path")
