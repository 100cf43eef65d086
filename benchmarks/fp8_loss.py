"""Validation loss in emulated FP8 against fp32: the quick start's model, for 300 steps and three seeds.

python benchmarks/fp8_loss.py [RECIPE ...]
"""

import argparse
import contextlib
import io
from statistics import mean

from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.train.config.load import load_config
from composer_ext.train.run import run

SEEDS = (1, 2, 3)
RECIPES = BACKENDS["emulated"].recipes


def validation_loss(backend: str, recipe: str, seed: int) -> float:
    overrides = [f"seed={seed}", f"train_loader.dataset.shuffle_seed={seed}", "max_duration=300ba"]
    overrides += ["eval_subset_num_batches=-1", "progress_bar=false", "log_to_console=false"]
    overrides += [f"algorithms.fp8_ckpt.fp8.backend={backend}", f"algorithms.fp8_ckpt.fp8.recipe={recipe}"]
    # Checkpointing changes no bit, and would only make this slower.
    overrides += ["algorithms.fp8_ckpt.checkpoint.targets=none"]
    with contextlib.redirect_stderr(io.StringIO()):
        trainer = run(load_config("quickstart", overrides))
    return float(trainer.state.eval_metrics["eval"]["LanguageCrossEntropy"].compute())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, metavar="RECIPE", help=f"of {', '.join(RECIPES)}")
    variants = {"fp32": ("none", "tensorwise")} | {name: ("emulated", name) for name in parser.parse_args().recipes}
    print(f"| | {' | '.join(f'seed {seed}' for seed in SEEDS)} | mean | against fp32 |")
    print("|---" * (len(SEEDS) + 3) + "|")
    means = {}
    for name, variant in variants.items():
        losses = [validation_loss(*variant, seed) for seed in SEEDS]
        means[name] = mean(losses)
        cells = " | ".join(f"{loss:.4f}" for loss in (*losses, means[name]))
        print(f"| {name} | {cells} | {means[name] / means['fp32'] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
