"""Findings on the YAML's `optimizer` section."""

import math
from collections.abc import Iterator

from packaging.version import Version

from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import Finding
from composer_ext.optim.options import FIRST_TORCH_WITH_MUON, OptimizerConfig

# With this, a weight halves in 700 steps. Recipes written for the decoupled optimizers stay below it.
_HEAVY_DECAY = 1e-3
# decoupled_sgdw has none.
_DEFAULT_LR = {"decoupled_adamw": 1e-3, "decoupled_lionw": 1e-4}


def optimizer_findings(optimizer: OptimizerConfig, facts: Facts) -> Iterator[Finding]:
    if optimizer.name.startswith("decoupled_"):
        yield from _heavy_decay(optimizer)
    torch = facts.packages.get("torch")
    if optimizer.name == "muon" and torch and torch.version.release < Version(FIRST_TORCH_WITH_MUON).release:
        message = f"muon needs torch {FIRST_TORCH_WITH_MUON} or later, and this is {torch.version}."
        fix = "Set optimizer.name=adamw, or install a newer torch: see docs/install.md."
        yield Finding("muon-missing", "error", message, fix)


def _heavy_decay(optimizer: OptimizerConfig) -> Iterator[Finding]:
    groups = {f"optimizer.param_groups.{index}": group for index, group in enumerate(optimizer.param_groups)}
    for key, section in {"optimizer": optimizer, **groups}.items():
        if (decay := section.weight_decay or 0) < _HEAVY_DECAY:
            continue
        message = (
            f"With `{key}.weight_decay: {decay:g}`, {optimizer.name} takes {100 * decay:g}% of every weight in each "
            "step at the peak rate. Unlike torch's AdamW, it does not multiply weight_decay by the learning rate."
        )
        if decay < 0.5:
            message += f" That halves a weight in {math.ceil(math.log(0.5) / math.log(1 - decay))} steps."
        lr = section.lr or optimizer.lr or _DEFAULT_LR[optimizer.name]
        fix = f"For torch's meaning, set `{key}.weight_decay={lr * decay:.2e}`"
        fix += " or `optimizer.name=adamw`." if optimizer.name == "decoupled_adamw" else "."
        yield Finding("weight-decay", "warning", message, fix)
