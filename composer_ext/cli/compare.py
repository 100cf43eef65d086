"""`composer-ext compare`."""

import json
import os
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from composer_ext.cli.arguments import plot_file
from composer_ext.console import console, notice, table
from composer_ext.errors import UsageError, missing_extra

_DEFAULT_PLOT = Path("compare.png")


def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="YAML... [KEY=VALUE]...", help="One YAML or several, and settings to replace in each."),
    ],
    steps: Annotated[int, typer.Option(min=3, help="Steps for each variant. The first two are not timed.")] = 20,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Run only the variants of this name. May be repeated.")
    ] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="Ranks to run on. Default: one for each GPU.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file. Default: compare.png.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Train a few steps in bf16 and in each kind of FP8, and say which to use."""
    from composer_ext.cli.comparison import report
    from composer_ext.cli.comparison.run import compare as run
    from composer_ext.train.config.load import load_config

    yamls = [argument for argument in arguments if "=" not in argument or os.path.isfile(argument)]  # noqa: PTH113
    overrides = [argument for argument in arguments if argument not in yamls]
    if not yamls:
        raise UsageError(
            "compare needs a YAML.", "It runs that YAML's model.", "composer-ext compare quickstart", id="yaml-needed"
        )
    for yaml in yamls[1:]:  # Before the first one's long run.
        load_config(yaml, overrides)
    plot = _plot_file(plot)

    comparisons = []
    for yaml in yamls:
        comparisons.append(found := run(yaml, overrides, steps=steps, world_size=world_size, only=only or ()))
        if not as_json:
            console().print(table(report.title(found), report.COLUMNS, map(report.cells, found.variants)))
            console().print("\n".join(report.remarks(found)), soft_wrap=True)
    if as_json:
        print(json.dumps({"comparisons": [asdict(found) for found in comparisons]}, indent=2))
    ran = [any(row.status == "ok" for row in found.variants) for found in comparisons]
    if plot and any(ran):
        report.plot(comparisons, plot)
        notice(f"The plot is in {plot}.")
    raise typer.Exit(0 if all(ran) else 1)


def _plot_file(asked: Path | None) -> Path | None:
    if asked or find_spec("matplotlib"):
        return plot_file(asked or _DEFAULT_PLOT)
    error = missing_extra("The plot", "matplotlib", "plot")
    notice(f"{error.problem} {error.fix}")
    return None
