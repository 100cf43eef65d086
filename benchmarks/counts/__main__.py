"""Count what one block's forward and backward would do on a GPU, for our backends and for the peers. No GPU is needed.

    python -m benchmarks.counts                              every row, as Markdown
    python -m benchmarks.counts mpt-3b te tensorwise         the rows that have all these words
    python -m benchmarks.counts llama3-8b ours,te-by-hand delayed kept --kernels
    python -m benchmarks.counts ours te default --options '{compile: true}'

Words: mpt-3b, llama3-8b; checkpointed, kept; ours, te-by-hand, torchtitan, llm-foundry; none, te, torchao; bf16 or a
recipe; default, unfused. A comma means "or". llm-foundry's rows need COMPOSER_EXT_FOUNDRY_PYTHON.
These are counts, not speeds. docs/figures.md has the method.
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import yaml

from benchmarks.counts.ledger import Counts, Kernel
from benchmarks.counts.rows import FOUNDRY_PYTHON, Row, all_rows, count_rows

_COLUMNS = ["Model", "Block", "FP8 TFLOP", "bf16 TFLOP", "Other traffic, GB", "Launches", "Casts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--options", type=yaml.safe_load, default={}, help="more of fp8_ckpt's options, for our rows")
    parser.add_argument("--te", default=os.environ.get("TE_VERSION", "2.19.0"), help="TE's release, 2.19 or later")
    layout = parser.add_mutually_exclusive_group()
    for name, effect in {
        "fsdp2": "TE's layers find themselves in an FSDP2 unit, and cast each weight again for backward",
        "fp32": "our rows have fp32 weights and hidden states under autocast, as on one GPU or under DDP",
    }.items():
        layout.add_argument(f"--{name}", dest="layout", action="store_const", const=name, default="bf16", help=effect)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--kernels", action="store_true", help="list each row's kernels")
    output.add_argument("--json", action="store_true", help="print a JSON object for each row")
    arguments = parser.parse_args()

    wanted = [set(word.split(",")) for word in arguments.words]
    rows = list(all_rows(arguments.options))
    if unknown := set().union(*wanted) - {word for row in rows for word in row.words}:
        parser.error(f"no row has the word {', '.join(sorted(unknown))}")
    rows = [row for row in rows if all(choices & set(row.words) for choices in wanted)]
    if not rows:
        parser.error("no row has all of those words")
    if any(choices & {"kept", "checkpointed"} and choices - {"kept", "checkpointed"} for choices in wanted):
        parser.error("give kept or checkpointed as a word of its own")
    if FOUNDRY_PYTHON not in os.environ and any(row.builder == "llm-foundry" for row in rows):
        parser.error(f"set {FOUNDRY_PYTHON} to a Python with llm-foundry, or add the word ours,te-by-hand,torchtitan")

    results = zip(rows, count_rows(rows, arguments.te, arguments.layout), strict=True)
    if arguments.json:
        for row, counts in results:
            totals = {"flops": counts.flops, "bytes": counts.moved, "launches": len(counts.kernels)}
            print(json.dumps({"row": row.words, **totals, "casts": counts.casts}), flush=True)
    else:
        _print_table(rows, results, arguments.kernels)


def _print_table(rows: list[Row], results: Iterator[tuple[Row, Counts]], kernels: bool) -> None:
    """A block's two rows, without and with checkpointing, share a line."""
    modes = list(dict.fromkeys(_mode(row) for row in rows))
    print(f"Each cell: {' / '.join(modes)}.\n")
    _print_cells(_COLUMNS)
    _print_cells(["---"] * 2 + ["--:"] * 5)
    while line := list(islice(results, len(modes))):
        figures = zip(*(_figures(counts) for _, counts in line), strict=True)
        _print_cells([line[0][0].model, _label(line[0][0]), *(_cell(values) for values in figures)])
        for row, counts in line if kernels else ():
            print(f"  {_mode(row)}:")
            _print_kernels(counts)


def _mode(row: Row) -> str:
    return "checkpointed" if row.checkpointed else "activations kept"


def _label(row: Row) -> str:
    if row.builder == "ours":
        label = "**ours**, bf16" if row.recipe == "bf16" else f"**ours**, {row.backend}, {row.recipe}"
        return f"{label}, `fuse: false`" if row.unfused else label
    if row.builder == "llm-foundry":
        return "llm-foundry, `te_ln_mlp`, delayed" if row.needs_te else "llm-foundry, bf16"
    return f"{'TE by hand' if row.needs_te else 'torchao as in torchtitan'}, {row.recipe}"


def _figures(counts: Counts) -> list[float]:
    flops = counts.flops
    if others := flops.keys() - {"fp8", "bf16"}:
        raise RuntimeError(f"There are matmuls in {others}, which the table has no column for")
    return [flops["fp8"] / 1e12, flops["bf16"] / 1e12, counts.moved / 1e9, len(counts.kernels), counts.casts]


def _cell(values: tuple[float, ...]) -> str:
    texts = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
    return " / ".join(texts) if any(values) else "0"


def _print_cells(cells: list[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _print_kernels(counts: Counts) -> None:
    by_name: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in counts.kernels:
        by_name[kernel.name].append(kernel)
    for name, kernels in sorted(by_name.items(), key=lambda item: -sum(kernel.moved for kernel in item[1])):
        each = " ".join(str(round(kernel.moved / 1e6)) for kernel in kernels if kernel.moved >= 1e6)
        line = f"    {sum(kernel.moved for kernel in kernels) / 1e6:6.0f} MB {len(kernels):3} x {name}"
        print(f"{line} ({each})" if " " in each else line)


if __name__ == "__main__":
    main()
