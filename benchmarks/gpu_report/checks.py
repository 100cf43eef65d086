"""The report's tests and its `compare`. Each gives its lines, and whether all went well."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.children import ROOT, run_module
from composer_ext.cli.comparison import report
from composer_ext.cli.comparison.run import compare

# The time may not reach to the end.
_MOST_TELLING = ("bf16+ckpt", "te-tensorwise+ckpt", "attention-*", "t*-tensorwise+ckpt", "*+ckpt")


def gpu_tests(seconds: float, on_gpu: bool, hide_te: bool) -> tuple[list[str], bool]:
    # Only the files that have such tests: the others import packages that this machine need not have.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in file.read_bytes()]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        arguments = ["-q", "-m", "gpu", "--tb=short", f"--junitxml={results}", "--continue-on-collection-errors"]
        ending = run_module("pytest", [*arguments, *files], seconds, hide_te)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    outcomes = {f"{case.get('classname')}.{case.get('name')}": _outcome(case) for case in cases if case.get("name")}
    lines = markdown.table(("Test", "Result"), outcomes.items())
    if ending.status is None:
        lines += [f"Stopped after {seconds:.0f} s.", ""]
    # On a GPU, skipping every test is no success.
    fine = ending.status == 0 and ("passed" in outcomes.values() if on_gpu else bool(outcomes))
    return [*lines, *markdown.fenced(ending.output[-20_000:])], fine


def _outcome(case: ElementTree.Element) -> str:
    if (skipped := case.find("skipped")) is not None:
        return f"skipped: {skipped.get('message')}"
    return "passed" if case.find("failure") is None and case.find("error") is None else "FAILED"


def comparison(seconds: float, overrides: Sequence[str], real_fp8: bool, steps: int) -> tuple[list[str], bool]:
    only = () if real_fp8 else ("????+ckpt", "emulated-tensorwise+ckpt")  # bf16 or fp32.
    found = compare("mpt-3b", overrides, steps=steps, world_size=1, only=only, first=_MOST_TELLING, seconds=seconds)
    lines = [f"{report.title(found)}, with `{' '.join(overrides)}`.", ""]
    lines += markdown.table(report.COLUMNS, map(report.cells, found.variants))
    lines += [*markdown.fenced("\n".join(report.remarks(found))), *markdown.fenced(json.dumps(asdict(found)), "json")]
    # A comparison needs both sides.
    ran = {row.abilities.is_fp8 for row in found.variants if row.status == "ok"}
    return lines, len(ran) == 2 and all(row.status != "failed" for row in found.variants)
