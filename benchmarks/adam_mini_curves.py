"""Loss curves of AdamMini against AdamW: a small MPT in fp32 on the built-in corpus, over three seeds.

All runs share one learning rate, and have no weight decay, which the two define differently.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from composer.loggers import InMemoryLogger
from matplotlib.figure import Figure

from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config

OPTIMIZERS: dict[str, dict[str, Any]] = {
    "AdamW": {"name": "decoupled_adamw"},
    "AdamMini": {"name": "adam_mini"},
    "AdamMini, whole_v": {"name": "adam_mini", "whole_v": True},
}
COLOURS = ("#0072B2", "#D55E00", "#009E73")
SEEDS = (1, 2, 3)
WINDOW = 20


def settings(optimizer: dict[str, Any], seed: int, steps: int) -> dict[str, Any]:
    sizes = {"d_model": 128, "n_heads": 4, "n_layers": 2, "max_seq_len": 64, "vocab_size": 256}
    training_text = {"local": "builtin", "split": "train", "shuffle": True, "shuffle_seed": seed}
    return {
        "seed": seed,
        "max_seq_len": 64,
        "model": {"name": "mpt_causal_lm", **sizes, "init_config": {"emb_init_std": 0.02}},
        "tokenizer": {"name": "bytes"},
        "train_loader": {"name": "text", "dataset": training_text},
        "eval_loader": {"name": "text", "dataset": {"local": "builtin", "split": "val"}},
        "optimizer": optimizer | {"lr": 2e-3, "betas": [0.9, 0.95], "weight_decay": 0},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "10ba", "alpha_f": 0.1},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "loggers": {"inmemory": {}},
        "max_duration": f"{steps}ba",
        "eval_interval": "1dur",
        "global_train_batch_size": 16,
        "device_train_microbatch_size": 16,
        "precision": "fp32",
        "log_to_console": False,
    }


def train(optimizer: dict[str, Any], seed: int, steps: int) -> tuple[list[float], float]:
    """The training loss of every step, and the held-out loss at the end."""
    trainer = build_trainer(parse_config(settings(optimizer, seed, steps)))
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
    for (name, optimizer), colour in zip(OPTIMIZERS.items(), COLOURS, strict=True):
        held_out = []
        for seed in SEEDS:
            losses, final = train(optimizer, seed, arguments.steps)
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
