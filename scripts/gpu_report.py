"""The one command for a GPU machine: the tests marked `gpu`, then `compare` on MPT-1B and MPT-3B, into one file.

It works offline, on one GPU of 80 GB, and ends within its time: a variant that does not fit in it is reported as not
run. `--miniature` shrinks the models, so that a CPU can check this script.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

from composer_ext.cli.comparison import report as compare_report
from composer_ext.cli.comparison.run import compare
from composer_ext.environment.collect import collect
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.imports import with_imports
from composer_ext.errors import ComposerExtError

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("torch", "mosaicml", "torchao", "triton", TE, FLASH)
_SETTINGS = ["tokenizer.name=bytes", "variables.data_local=builtin", "device_train_microbatch_size=8"]
_FULL_SIZE = ["global_train_batch_size=16"]
_MINIATURE = ["global_train_batch_size=8", "max_seq_len=32", "model.vocab_size=256", "model.d_model=64"]
_MINIATURE += ["model.n_heads=2", "model.n_layers=2"]
# The part of the time by whose end each stage is over. What one leaves, the next may use.
_TESTS_END, _MODEL_ENDS = 0.3, {"mpt-1b": 0.58, "mpt-3b": 0.97}

# A section of the report, and whether all went well in it.
Section = tuple[list[str], bool]


def machine(facts: Facts) -> list[str]:
    versions = ", ".join(f"{name} {facts.version(name) or 'not installed'}" for name in _PACKAGES)
    device = facts.devices[0].name if facts.devices else "None. **No figure below is a GPU result.**"
    return [f"- GPU: {device}", f"- Driver: {facts.driver or 'none'}", f"- Packages: {versions}"]


def gpu_tests(seconds: float, on_gpu: bool) -> Section:
    # Only the files that have such tests: the others import packages that this machine need not have.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in file.read_bytes()]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+", errors="replace") as output:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", f"--junitxml={results}"]
        command += ["--continue-on-collection-errors", *files]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then reports the tests that it did finish.
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
            print(f"Stopped after {seconds:.0f} s.", file=output)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
        output.seek(0)
        log = output.read()[-20_000:]
    outcomes = {f"{case.get('classname')}.{case.get('name')}": _outcome(case) for case in cases if case.get("name")}
    # On a GPU, skipping every test is no success.
    fine = process.returncode == 0 and ("passed" in outcomes.values() if on_gpu else bool(outcomes))
    return [*markdown_table(("Test", "Result"), [[*item] for item in outcomes.items()]), "", *fenced(log, "text")], fine


def _outcome(case: ElementTree.Element) -> str:
    if (skipped := case.find("skipped")) is not None:
        return f"skipped: {skipped.get('message')}"
    return "passed" if case.find("failure") is None and case.find("error") is None else "FAILED"


def comparison(yaml: str, facts: Facts, miniature: bool, seconds: float) -> Section:
    # Most telling first, since the time may not reach to the end.
    if not facts.devices or min(facts.capabilities) < (8, 9):
        only = ["bf16+ckpt" if facts.devices else "fp32+ckpt", "emulated-tensorwise+ckpt"]
    else:
        only = ["bf16*+ckpt", "t*-tensorwise+ckpt", "t*+ckpt", "*"]
    overrides = [*_SETTINGS, *(_MINIATURE if miniature else _FULL_SIZE)]
    try:
        found = compare(yaml, overrides, steps=4 if miniature else 8, world_size=1, only=only, seconds=seconds)
    except ComposerExtError as error:
        return fenced(str(error), "text"), False
    lines = [f"{compare_report.title(found)}, with `{' '.join(overrides)}`.", ""]
    lines += markdown_table(compare_report.COLUMNS, [compare_report.cells(row) for row in found.variants])
    lines += ["", *fenced("\n".join(compare_report.remarks(found)), "text"), ""]
    lines += fenced(json.dumps(asdict(found)), "json")
    # A comparison needs both sides.
    ran = {not row.abilities.is_fp8 for row in found.variants if row.status == "ok"}
    return lines, len(ran) == 2 and all(row.status != "failed" for row in found.variants)


def markdown_table(columns: tuple[str, ...], rows: list[list[str]]) -> list[str]:
    cells = [columns, ["---"] * len(columns), *rows]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]


def fenced(text: str, language: str) -> list[str]:
    return [f"````{language}", text.rstrip(), "````"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--miniature", action="store_true")
    arguments = parser.parse_args()
    start = time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    facts = with_imports(collect(), ["torch"])
    if not facts.devices and not arguments.miniature:
        sys.exit("torch sees no GPU here. `composer-ext check` says why, and --miniature runs without one.")

    def until(share: float) -> float:
        return start + share * arguments.minutes * 60 - time.monotonic()

    lines = ["# composer-ext GPU report" + " (miniature)" * arguments.miniature, "", *machine(facts)]
    failed = []

    def add(name: str, section: Section) -> None:
        lines.extend(["", f"## {name}", "", *section[0]])
        failed.extend([] if section[1] else [name])
        # After each stage, so that a job that is cut off leaves what it had.
        arguments.output.write_text("\n".join(lines) + "\n", encoding="utf-8")

    arguments.output.write_text("", encoding="utf-8")  # A wrong path shows now, not minutes later.
    add("Tests", gpu_tests(until(_TESTS_END), bool(facts.devices)))
    for yaml, end in _MODEL_ENDS.items():
        add(yaml, comparison(yaml, facts, arguments.miniature, until(end)))
    verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing failed."
    add("Result", ([f"{verdict} It took {time.monotonic() - start:.0f} s."], True))
    print(f"{verdict} The report is in {arguments.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
