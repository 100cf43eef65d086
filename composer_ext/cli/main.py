"""The `composer-ext` command. Commands import what is heavy only when they run, so that `--help` is quick."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer

from composer_ext.cli.check import check
from composer_ext.cli.compare import compare
from composer_ext.cli.export import export
from composer_ext.cli.plan import plan
from composer_ext.cli.train import train
from composer_ext.console import console
from composer_ext.errors import ComposerExtError, UsageError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train)
app.command()(check)
app.command()(plan)
app.command()(compare)
app.command()(export)


def _print_version(asked: bool) -> None:
    if asked:
        console().print(f"composer-ext {version('composer-ext')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """FP8 training with exact activation checkpointing for MosaicML Composer.

    Exit status: 0 fine or warnings only, 1 the run can't work, 2 wrong usage.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status. A user's mistake is printed without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="composer-ext")
        except ComposerExtError as error:
            rank = os.environ.get("RANK", "0")
            console(stderr=True).print(f"Error{'' if rank == '0' else f' on rank {rank}'}: {error}", soft_wrap=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console(stderr=True).print(f"Warning: {message}", soft_wrap=True)


if __name__ == "__main__":
    main()
