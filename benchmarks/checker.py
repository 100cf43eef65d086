"""Time the environment check, and the stop of a run that can't work. Meant for a machine with no GPU.

    python -m benchmarks.checker [--repeats 3]

The rehearsal downloads the gpt2 tokenizer, unless Hugging Face's cache has it.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A command, its target in seconds, and words that show that it did its job.
COMMANDS = [
    ("composer-ext check --help", 1, "--rehearse"),
    ("composer-ext check yamls/mpt-3b.yaml --gpu h100 --world-size 8", 10, "not-checked"),
    ("composer-ext check yamls/quickstart.yaml", 10, "0 errors"),
    ("composer scripts/train.py yamls/mpt-3b.yaml", 20, "needs a GPU"),
    ("composer-ext check yamls/mpt-3b.yaml tokenizer.name=openai-community/gpt2 --rehearse", 120, "rehearsal passed"),
]


def seconds(command: str, expected: str) -> float:
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    start = time.perf_counter()
    ran = subprocess.run(command.split(), cwd=ROOT, env=variables, capture_output=True, text=True)
    if expected not in ran.stdout + ran.stderr:
        sys.exit(f"`{command}` did not print `{expected}`:\n{ran.stdout}{ran.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(f"| Command | Median of {repeats}, s | Target, s |\n|---|---|---|")
    for command, target, expected in COMMANDS:
        median = statistics.median(seconds(command, expected) for _ in range(repeats))
        print(f"| `{command}` | {median:.1f} | {target} |", flush=True)


if __name__ == "__main__":
    main()
