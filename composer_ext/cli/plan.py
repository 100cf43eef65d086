"""`composer-ext plan`."""

import json
import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from composer_ext.cli.arguments import Overrides, Yaml, plot_file
from composer_ext.console import console, notice
from composer_ext.core.sizes import parse_size
from composer_ext.errors import ComposerExtError, UsageError

_POINTS_PLOTTED = 25


class Goal(StrEnum):
    largest = "largest"
    fastest = "fastest"


def plan(
    yaml: Yaml,
    overrides: Overrides = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Memory for each device: 70GiB, or auto. Default: the YAML's, or auto."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Plan for this GPU, such as h100, or for cpu. Default: this machine."),
    ] = None,
    world_size: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="Ranks; this machine's GPUs by default.")
    ] = None,
    microbatch: Annotated[Goal | None, typer.Option(help="Also find the microbatch size.")] = None,
    reserve: Annotated[
        int | None,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Room for the allocator. Default: 10, and 2 on a CPU."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Add a row for each block.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw step time against memory in a .png, .svg or .pdf file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Find the fastest sharding and checkpointing that fit a memory budget. Needs no GPU."""
    from composer_ext.environment.facts import TE
    from composer_ext.environment.import_trial import without_collecting
    from composer_ext.environment.imports import hide
    from composer_ext.train.config.load import load_config

    _check_flags(budget, gpu)
    plot = plot and plot_file(plot)
    config = load_config(yaml, overrides or [])
    if "composer" not in sys.modules:
        hide(TE)  # It is only modelled here, and on a machine without a GPU it would stop Composer's import.
        with without_collecting():
            import_module("composer")

    from composer_ext.planner import report
    from composer_ext.train.plan_request import PlanRequest, prepare

    share = None if reserve is None else reserve / 100
    planner, limit = prepare(config, PlanRequest(budget, gpu, world_size, microbatch and microbatch.value, share))  # type: ignore[arg-type]
    job, found = planner.job, planner.plan(limit)
    others = {"no checkpointing": planner.without_a_plan("none"), "full checkpointing": planner.without_a_plan("all")}
    estimates = {"this plan": found.estimate, **others}
    if plot:
        report.plot(job, limit, planner.frontier(_POINTS_PLOTTED), estimates, plot)
        notice(f"The plot is in {plot}.")

    settings = planner.options.with_defaults(found.settings).given()
    del settings["budget"]
    beside = report.settings_beside_fp8_ckpt(job, found, config.fsdp_config)
    if as_json:
        fields = {"budget_bytes": limit, "solve_seconds": found.solve_seconds, "fp8_ckpt": settings}
        fields |= {**beside, **report.as_json(job, limit, found.estimate)}
        fields |= {name.replace(" ", "_"): report.as_json(job, limit, other) for name, other in others.items()}
        print(json.dumps(fields | ({"modules": report.modules_as_json(found)} if verbose else {}), indent=2))
        return
    console().print(report.describe(job), report.summary(job, limit, estimates), sep="\n")
    if verbose:
        console().print(report.modules(found))
    paste = {"algorithms": {"fp8_ckpt": settings}, **beside}
    console().print(f"\nIn the YAML:\n\n{report.as_yaml(paste)}", end="", soft_wrap=True)


def _check_flags(budget: str | None, gpu: str | None) -> None:
    from composer_ext.environment.gpus import find_gpu

    try:
        if budget not in (None, "auto"):
            parse_size(budget)
        if gpu is not None and gpu.strip().lower() != "cpu":
            find_gpu(gpu)
    except ComposerExtError as error:
        raise UsageError(error.problem, error.cause, error.fix, id=error.id) from None
