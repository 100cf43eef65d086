"""From the YAML's `optimizer` section to an optimizer."""

import re
from collections.abc import Iterable
from typing import Any

from composer.optim import DecoupledSGDW
from torch import nn
from torch.optim import Optimizer

from composer_ext.errors import ComposerExtError
from composer_ext.optim.adam_mini import AdamMini
from composer_ext.optim.elementwise import AdamW, DecoupledAdamW, DecoupledLionW
from composer_ext.optim.muon import Muon, split_for_muon
from composer_ext.optim.options import OptimizerConfig

_OPTIMIZERS = {
    "adamw": AdamW,
    "muon": Muon,
    "decoupled_adamw": DecoupledAdamW,
    "decoupled_lionw": DecoupledLionW,
    "decoupled_sgdw": DecoupledSGDW,
}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer:
    """What the model itself freezes, such as LoRA's base, stays out of it.

    What `disable_grad` freezes keeps its place, with no state: saved groups are matched by their position.
    """
    named = dict(model.named_parameters())
    parameters = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    for pattern in config.disable_grad:
        for name in _matching(pattern, named, "disable_grad"):
            named[name].requires_grad_(False)
    if config.name == "adam_mini":
        optimizer = AdamMini(model, **config.keywords)
        optimizer.param_groups[0]["params"] = list(parameters.values())
        return optimizer

    groups: list[dict[str, Any]] = []
    for group in config.param_groups:
        names = _matching(group.param_str_match, parameters, "param_groups")
        groups.append({"params": [parameters.pop(name) for name in names], **group.keywords})
    if parameters:
        groups.insert(0, {"params": list(parameters.values())})
    if config.name == "muon":
        groups = split_for_muon(groups, model)
    return _OPTIMIZERS[config.name](groups, **config.keywords)


def _matching(pattern: str, names: Iterable[str], key: str) -> list[str]:
    if matches := [name for name in names if re.search(pattern, name)]:
        return matches
    raise ComposerExtError(
        f"`{pattern}` under optimizer.{key} matches no parameter.",
        f"It is a regular expression, searched for in names such as `{next(iter(names), '')}`, "
        "though a group takes no frozen parameter, and none that an earlier group took.",
        "Correct or remove it.",
        id="parameter-pattern-unmatched",
    )
