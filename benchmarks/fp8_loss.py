"""Validation loss in emulated FP8 against fp32: the quick start's model, for 300 steps and three seeds.

python -m benchmarks.fp8_loss [--experts] [RECIPE ...]
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from statistics import mean

from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.train.config.load import load_config
from composer_ext.train.config.model import HFConfig
from composer_ext.train.run import run

SEEDS = (1, 2, 3)
RECIPES = BACKENDS["emulated"].recipes
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 272,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.01,
}


def validation_loss(backend: str, recipe: str, seed: int, experts: bool) -> float:
    overrides = [f"seed={seed}", f"train_loader.dataset.shuffle_seed={seed}", "max_duration=300ba"]
    overrides += ["eval_subset_num_batches=-1", "progress_bar=false", "log_to_console=false"]
    overrides += [f"algorithms.fp8_ckpt.fp8.backend={backend}", f"algorithms.fp8_ckpt.fp8.recipe={recipe}"]
    # Checkpointing changes no bit, and would only make this slower.
    overrides += ["algorithms.fp8_ckpt.checkpoint.targets=none"]
    with contextlib.redirect_stderr(io.StringIO()), tempfile.TemporaryDirectory() as folder:
        config = load_config("quickstart", overrides)
        if experts:
            Path(folder, "config.json").write_text(json.dumps(MIXTURE))
            model = HFConfig(name="hf_causal_lm", pretrained_model_name_or_path=folder, pretrained=False)
            config = config.model_copy(update={"model": model})
        trainer = run(config)
    return float(trainer.state.eval_metrics["eval"]["LanguageCrossEntropy"].compute())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, metavar="RECIPE", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--experts", action="store_true", help="train a small Qwen3-MoE in place of that model")
    arguments = parser.parse_args()
    variants = {"fp32": ("none", "tensorwise")} | {name: ("emulated", name) for name in arguments.recipes}
    print(f"| | {' | '.join(f'seed {seed}' for seed in SEEDS)} | mean | against fp32 |")
    print("|---" * (len(SEEDS) + 3) + "|")
    means = {}
    for name, variant in variants.items():
        losses = [validation_loss(*variant, seed, arguments.experts) for seed in SEEDS]
        means[name] = mean(losses)
        cells = " | ".join(f"{loss:.4f}" for loss in (*losses, means[name]))
        print(f"| {name} | {cells} | {means[name] / means['fp32'] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
