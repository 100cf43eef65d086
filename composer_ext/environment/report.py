"""Findings as a table for people, or as JSON for programs."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from composer_ext.console import console, table
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.findings import Finding, errors
from composer_ext.environment.redaction import redact


def print_json(findings: Sequence[Finding]) -> None:
    print(json.dumps({"findings": [asdict(finding) for finding in findings]}, indent=2))


def print_report(facts: Facts | None, findings: Sequence[Finding]) -> None:
    output = console()
    if facts:
        output.print(table("Environment", ["", ""], _environment(facts)))
    if findings:
        rows = [(finding.severity, finding.id, finding.message) for finding in findings]
        shown = table("Findings", ["Severity", "Id", "What was found"], rows)
        for column in shown.columns[:2]:
            column.no_wrap = True
        output.print(shown)
    # Outside the table, whose borders and line breaks would spoil a paste.
    if fixes := dict.fromkeys(f"  {finding.id}: {finding.fix}" for finding in findings if finding.fix):
        output.print("\n".join(["Fixes", *fixes]), soft_wrap=True)
    output.print(_summary(findings), soft_wrap=True)


def _environment(facts: Facts) -> list[tuple[str, str]]:
    devices = facts.devices or ()
    gpus = ", ".join(f"{devices.count(device)} × {device.name}" for device in dict.fromkeys(devices)) or "none"
    rows = {
        "GPUs": f"{devices[0].name} (assumed)" if facts.assumed else gpus,
        "ranks": facts.world_size,
        "driver": "not checked" if facts.assumed else facts.driver or "none",
        "CUDA, cuDNN": f"{facts.torch.cuda or 'none'}, {facts.torch.cudnn or 'unknown'}",
        **{name: facts.version(name) or "not installed" for name in ("torch", "mosaicml", TE, FLASH, "torchao")},
        "transformers": facts.version("transformers") or "not installed",
        **{
            name: package.version for name, package in facts.packages.items() if name.startswith(TE) or "triton" in name
        },
    }
    return [(name, redact(str(value))) for name, value in rows.items()]


def _summary(findings: Sequence[Finding]) -> str:
    failed, warned = len(errors(findings)), sum(finding.severity == "warning" for finding in findings)
    counts = f"{failed} {'error' if failed == 1 else 'errors'}, {warned} {'warning' if warned == 1 else 'warnings'}."
    rehearsed = any(finding.id == "rehearsal" and finding.severity == "info" for finding in findings)
    if failed:
        return f"{counts} {'The rehearsal passed, but the' if rehearsed else 'The'} run can't work as it is."
    return f"{counts} Nothing that was checked stops this run."
