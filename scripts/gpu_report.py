"""The one command for a GPU machine. It measures MPT-3B, ours and the peers', runs the tests marked `gpu`, and writes
one file.

It works offline, on one GPU of 80 GB, and ends within its time: what does not fit in it is reported as not run.
`--miniature` shrinks the model, so that a CPU can check this script.
"""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `benchmarks`, which is not installed.

from benchmarks.gpu_report import checks, markdown
from benchmarks.gpu_report.speeds import FULL_SIZE, MINIATURE, Speeds
from composer_ext.cli.comparison.variants import available_recipes
from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.options import Options
from composer_ext.environment.collect import collect
from composer_ext.environment.facts import FLASH, TE, Facts
from composer_ext.environment.imports import with_imports

_PACKAGES = ("torch", "mosaicml", "torchao", "triton", TE, FLASH)
# In the order in which they run, with their shares of the time. What one leaves, the later ones get.
_PARTS = {"ours": 3, "peers": 4, "tests": 2, "compare": 3}
# For stopping the last child and writing the file.
_SECONDS_IN_HAND = 10

# A section's title, its lines, and whether all went well in it.
Section = tuple[str, list[str], bool]


def machine(facts: Facts, notes: list[str]) -> list[str]:
    versions = ", ".join(f"{name} {facts.version(name) or 'not installed'}" for name in _PACKAGES)
    device = facts.devices[0].name if facts.devices else "None. **No figure below is a GPU result.**"
    lines = [f"GPU: {device}", f"Driver: {facts.driver or 'none'}", f"Packages: {versions}", *notes]
    return [*(f"- {line}" for line in lines), ""]


def run_part(part: str, end: float, speeds: Speeds, facts: Facts) -> Iterator[Section]:
    """Each time that the part has more to report."""
    if part == "tests":
        yield "Tests", *checks.gpu_tests(end - time.monotonic(), bool(facts.devices), speeds.hide_te)
    elif part == "compare":
        microbatch = speeds.size.microbatches[0]
        overrides = replace(speeds.size, batch=2 * microbatch).overrides
        overrides += [f"device_train_microbatch_size={microbatch}", *speeds.overrides]
        real_fp8 = not all(BACKENDS[backend].is_emulation for backend, _ in speeds.recipes)
        steps = 4 if speeds.size is MINIATURE else 8
        yield "Compare", *checks.comparison(end - time.monotonic(), overrides, real_fp8, steps)
    else:
        # The peers are always measured beside us, on the same card.
        stages = [] if speeds.rows else [speeds.measure_ours(end, only_as_shipped=part == "peers")]
        if part == "peers":
            stages.append(speeds.measure_peers(end))
        for stage in stages:
            for _ in stage:
                yield "Speed", speeds.lines(), speeds.fine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--miniature", action="store_true")
    parser.add_argument("--part", action="append", choices=_PARTS, help="run only this one; may be repeated")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to replace in our runs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    start = time.monotonic()
    end = start + 60 * arguments.minutes - _SECONDS_IN_HAND
    os.environ["HF_HUB_OFFLINE"] = "1"
    facts = with_imports(collect(), ["torch", TE, "torchao"])
    if not facts.devices and not arguments.miniature:
        sys.exit("torch sees no GPU here. `composer-ext check` says why, and --miniature runs without one.")
    recipes, notes = available_recipes(facts, Options())
    size = MINIATURE if arguments.miniature else FULL_SIZE
    speeds = Speeds(size, recipes, arguments.overrides, bool(facts.failure(TE)))
    title = "# composer-ext GPU report (miniature)" if arguments.miniature else "# composer-ext GPU report"
    sections: dict[str, tuple[list[str], bool]] = {}

    def write() -> None:
        lines = [title, "", *machine(facts, notes)]
        for name, (body, _) in sections.items():
            lines += [f"## {name}", "", *body]
        arguments.output.write_text("\n".join(lines), encoding="utf-8")

    write()  # A wrong path shows now, not minutes later.
    shares = {part: share for part, share in _PARTS.items() if part in (arguments.part or _PARTS)}
    for part in list(shares):
        now = time.monotonic()
        part_end = now + (end - now) * shares[part] / sum(shares.values())
        del shares[part]
        try:
            for name, lines, fine in run_part(part, part_end, speeds, facts):
                sections[name] = lines, fine
                write()  # A job that is cut off leaves what it had.
        except Exception:
            sections[f"The part `{part}`"] = markdown.fenced(traceback.format_exc()), False
            write()
    failed = [name for name, (_, fine) in sections.items() if not fine]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing failed."
    sections["Result"] = [f"{verdict} It took {time.monotonic() - start:.0f} s.", ""], True
    write()
    print(f"{verdict} The report is in {arguments.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
