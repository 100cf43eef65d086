"""The arguments that commands share."""

from typing import Annotated

import typer

Yaml = Annotated[
    str, typer.Argument(metavar="YAML", help="A YAML file, or the name of a shipped one, such as quickstart or mpt-3b.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's, such as optimizer.lr=1e-4."),
]
