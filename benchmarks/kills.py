"""Kill training with SIGKILL at random moments, resume it, and compare its end with an unbroken run's.

    python -m benchmarks.kills [--kills 20] [--seed 0]

The run has FP8 (emulated), checkpointed blocks, dropout, AdamW, shuffled data and several epochs, and keeps two
checkpoints, saved in the background in half of the runs. One rank dies first, either just before one of the file
operations of a save, or a random time after one.
The exit status is 1 unless every run ends with the same bits in its weights, and the same files in its folder.
"""

import argparse
import itertools
import multiprocessing
import random
import sys
import tempfile
from pathlib import Path

from tests.train.saving.kills import LAYOUTS, trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Ranks fork from a process that has the imports.
    multiprocessing.set_forkserver_preload(["composer_ext.train.run", "composer_ext.core.fp8.torchao", "torch._dynamo"])
    chance, same = random.Random(arguments.seed), 0
    print("| Ranks and saves | First to die | Delay, ms | Left in the folder | Same end |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        sources = [trials(layout, Path(tempfile.mkdtemp(dir=root)), chance) for layout in LAYOUTS]
        for source in itertools.islice(itertools.cycle(sources), arguments.kills):
            trial = next(source)
            same += trial.same
            victim, delay = f"rank {trial.kill.rank}", round(trial.kill.delay * 1000)
            cells = [trial.layout, victim, delay, " ".join(trial.left), "yes" if trial.same else "NO"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print(f"\n{same} of {arguments.kills} killed runs ended with the unbroken run's weights and files.")
    sys.exit(same != arguments.kills)


if __name__ == "__main__":
    main()
