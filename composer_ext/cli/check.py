"""`composer-ext check`."""

from typing import Annotated

import typer

from composer_ext.cli.arguments import Overrides

_YAML_HELP = "A YAML file or the name of a shipped one. Without it, fp8_ckpt's defaults are judged."


def check(
    yaml: Annotated[str | None, typer.Argument(metavar="[YAML]", help=_YAML_HELP)] = None,
    overrides: Overrides = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Judge for this GPU, such as h100.")] = None,
    world_size: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="Ranks; this machine's GPUs by default.")
    ] = None,
    waive: Annotated[list[str] | None, typer.Option(metavar="ID", help="Let a finding pass. Repeatable.")] = None,
    probe: Annotated[bool, typer.Option("--probe", help="Run the YAML's blocks on the real backend.")] = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run the whole YAML in miniature.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Find out before launch whether a run will work."""
    from composer_ext.cli.trials.run_checks import CheckRequest, run_checks
    from composer_ext.environment.findings import errors
    from composer_ext.environment.report import print_json, print_report

    arguments = [*([yaml] if yaml is not None else []), *(overrides or [])]
    ids = [word.strip() for given in waive or [] for word in given.split(",")]
    facts, findings = run_checks(CheckRequest(arguments, gpu, world_size, ids, probe, rehearse))
    if as_json:
        print_json(findings)
    else:
        print_report(facts, findings)
    raise typer.Exit(1 if errors(findings) else 0)
