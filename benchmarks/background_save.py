"""How long a save holds training up, blocking and in the background. The two take turns in one Trainer.

    python -m benchmarks.background_save [--folder DIR] [--turns 5]

The model has 25 million parameters, which with AdamW's moments are 0.3 GB. The time runs from the call until every rank
may train again. It leaves out the processor time that the writing thread then takes from the steps.
"""

import argparse
import statistics
import tempfile
import time

import torch.distributed

from benchmarks.turns import print_table, spread
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.saving.base import Saver
from tests.parallel.jobs import settings
from tests.ranks import run_ranks


def seconds_held_up(folder: str, kind: str, turns: int) -> dict[bool, list[float]]:
    yaml = settings(
        model={"d_model": 512, "n_heads": 8, "n_layers": 8},
        optimizer={"name": "decoupled_adamw", "lr": 1e-4},
        fsdp_config={"state_dict_type": kind},
        max_duration="1ba",
        global_train_batch_size=2,
        save_folder=folder,
        save_in_background=True,
    )
    trainer = build_trainer(parse_config(yaml))
    trainer.fit()
    saver = next(callback for callback in trainer.state.callbacks if isinstance(callback, Saver))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for in_background in [False, True] * turns:
        torch.distributed.barrier()
        start = time.perf_counter()
        saver.save(trainer.state, trainer.logger, in_background=in_background)
        seconds[in_background].append(time.perf_counter() - start)
        saver.finish(trainer.state, trainer.logger)
    trainer.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="Where to save; the temporary folder by default.")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    rows = []
    for ranks, kind in [(1, "full"), (2, "sharded")]:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            by_rank = run_ranks(ranks, seconds_held_up, folder, kind, arguments.turns)
        blocking, background = (
            [max(turn) for turn in zip(*(seconds[way] for seconds in by_rank), strict=True)] for way in (False, True)
        )
        share = statistics.median(background) / statistics.median(blocking)
        rows.append([ranks, kind, spread(blocking), spread(background), f"{share:.2f}"])
    print_table(["Ranks", "Checkpoint", "Blocking, s", "In the background, s", "Share"], rows)


if __name__ == "__main__":
    main()
