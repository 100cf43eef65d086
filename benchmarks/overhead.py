"""What fp8_ckpt adds to a step, over the same checkpointing and compiling applied by hand, in Composer's Trainer.

At MPT-125M's size even two equal Trainers differ by several percent, which a second one by hand shows. So it is also
measured on a model of the same depth that is too narrow to hide it: fp8_ckpt's own work depends on the number of
blocks, not on their width.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from composer import Callback, Logger, State, Trainer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmarks.turns import print_table
from composer_ext import FP8Checkpointing
from composer_ext.optim.build import build_optimizer
from composer_ext.optim.options import OptimizerConfig
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models.block import MPTBlock
from composer_ext.train.models.build import build_model

WARM_UP = 2


class Clock(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._started = time.perf_counter()

    def batch_end(self, state: State, logger: Logger) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def checkpointed(block: MPTBlock, *args: object) -> torch.Tensor:
    return checkpoint(MPTBlock.forward, block, *args, use_reentrant=False)


def build(config: MPTConfig, by_hand: bool) -> tuple[Trainer, Clock]:
    model, clock = build_model(config, meta=False), Clock()
    if by_hand:
        compiled = torch.compile(checkpointed, dynamic=False)
        for block in model.model.transformer.blocks:
            block.forward = partial(compiled, block)
    rows = torch.randint(config.vocab_size, (400, config.max_seq_len))
    trainer = Trainer(
        model=model,
        optimizers=build_optimizer(OptimizerConfig(name="decoupled_adamw", lr=1e-4), model),
        train_dataloader=DataLoader([{"input_ids": row, "labels": row} for row in rows], batch_size=2),
        algorithms=[] if by_hand else [FP8Checkpointing(fp8={"backend": "none"}, compile=True)],
        precision="amp_bf16" if torch.cuda.is_available() else "fp32",
        callbacks=[clock],
        progress_bar=False,
    )
    return trainer, clock


def measure(config: MPTConfig, turns: int) -> list[float]:
    """The median step by hand, with fp8_ckpt and by hand again."""
    sides = [build(config, by_hand) for by_hand in (True, False, True)]
    for turn in range(WARM_UP + turns):
        for trainer, _ in reversed(sides) if turn % 2 else sides:
            trainer.fit(duration="1ba", reset_time=True)
    for trainer, _ in sides:
        trainer.close()
    return [statistics.median(clock.seconds[WARM_UP:]) for _, clock in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--turns", type=int, default=12, help="at full width; twenty times as many at width 32")
    options = parser.parse_args()
    narrow = MPTConfig(d_model=32, n_heads=2, n_layers=options.layers, max_seq_len=16, vocab_size=256)
    full = MPTConfig(d_model=options.width, n_heads=12, n_layers=options.layers, max_seq_len=512)
    results = {32: measure(narrow, 20 * options.turns), options.width: measure(full, options.turns)}
    print_table(
        ["width", "by hand, ms", "`fp8_ckpt`, ms", "by hand again, ms"],
        [[width, *(f"{1000 * seconds:.1f}" for seconds in medians)] for width, medians in results.items()],
    )


if __name__ == "__main__":
    main()
