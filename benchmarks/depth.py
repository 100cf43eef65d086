"""How start-up, compile time and step time grow with depth: the real train script, each run with an empty cache."""

import argparse
import re
import statistics
import tempfile

from benchmarks.turns import Run, our_command, print_table, spread

FIT_START = re.compile("Blocks checkpointed")


def measure(layers: int, options: argparse.Namespace) -> list[object]:
    # A small vocabulary, so that the blocks are nearly all of a step.
    sizes = [f"model.n_layers={layers}", f"model.d_model={options.width}", "model.n_heads=6", "model.vocab_size=256"]
    with (
        tempfile.TemporaryDirectory() as cache,
        Run(our_command(2 + options.steps, 2, 512, *sizes), {"TORCHINDUCTOR_CACHE_DIR": cache}) as run,
    ):
        start_up, first, _ = run.until(FIT_START), run.until(), run.until()
        seconds = [run.until() for _ in range(options.steps)]
    step = statistics.median(seconds)
    return [layers, f"{start_up:.1f}", f"{first - step:.1f}", spread(seconds), f"{1000 * step / layers:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 12, 40])
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    columns = ["blocks", "start-up, s", "compile, s", "s a step: median (range)", "ms a block"]
    print_table(columns, [measure(layers, options) for layers in options.layers])


if __name__ == "__main__":
    main()
