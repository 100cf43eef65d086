"""Loss curves of AdamMini against AdamW: the quickstart model in fp32 on the built-in corpus, over three seeds.

All runs share one learning rate, the quickstart's, and have no weight decay, which the two define differently.
"""

import argparse
import statistics
from pathlib import Path

from composer.loggers import InMemoryLogger
from matplotlib.figure import Figure

from composer_ext.config.load import load_config
from composer_ext.train.build import build_trainer

OPTIMIZERS = {
    "AdamW": ["optimizer.name=decoupled_adamw"],
    "AdamMini": ["optimizer.name=adam_mini"],
    "AdamMini, whole_v": ["optimizer.name=adam_mini", "optimizer.whole_v=true"],
}
COLOURS = ("#0072B2", "#D55E00", "#009E73")
SEEDS = (1, 2, 3)
WINDOW = 20


def train(overrides: list[str], seed: int, steps: int) -> tuple[list[float], float]:
    """The training loss of every step, and the held-out loss at the end."""
    common = ["algorithms.fp8_ckpt=false", "precision=fp32", "progress_bar=false", "log_to_console=false"]
    common += [f"seed={seed}", f"train_loader.dataset.shuffle_seed={seed}", f"max_duration={steps}ba"]
    common += ["optimizer.weight_decay=0", "eval_subset_num_batches=-1", "loggers=[inmemory]"]
    trainer = build_trainer(load_config("quickstart", common + overrides))
    trainer.fit()
    trainer.close()
    (log,) = (logger for logger in trainer.logger.destinations if isinstance(logger, InMemoryLogger))
    losses = [float(loss) for _, loss in log.data["loss/train/total"]]
    return losses, float(log.most_recent_values["metrics/eval/LanguageCrossEntropy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("adam-mini-loss.png"))
    arguments = parser.parse_args()
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    rows = []
    for (name, overrides), colour in zip(OPTIMIZERS.items(), COLOURS, strict=True):
        held_out = []
        for seed in SEEDS:
            losses, final = train(overrides, seed, arguments.steps)
            held_out.append(final)
            steps = range(WINDOW, len(losses) + 1)
            means = [statistics.fmean(losses[step - WINDOW : step]) for step in steps]
            axes.plot(steps, means, color=colour, linewidth=1, label=name if seed == SEEDS[0] else None)
        rows.append([name, *(f"{loss:.3f}" for loss in [*held_out, statistics.fmean(held_out)])])
    print(f"Held-out loss after {arguments.steps} steps\n")
    for row in [["Optimizer", *(f"Seed {seed}" for seed in SEEDS), "Mean"], ["---"] * (len(SEEDS) + 2), *rows]:
        print(f"| {' | '.join(row)} |")

    axes.set(xlabel="Step", ylabel=f"Training loss, mean of {WINDOW} steps", title="Two-layer MPT, three seeds each")
    axes.set_ylim(top=3.2)  # The first steps fall from ln 256, and would flatten the rest.
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
