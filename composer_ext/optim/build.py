"""From the YAML's `optimizer` section to an optimizer."""

import re
from collections.abc import Iterable
from typing import Any

from composer.optim import DecoupledSGDW
from torch import nn
from torch.optim import Optimizer

from composer_ext.errors import ComposerExtError
from composer_ext.optim.decoupled import DecoupledAdamW, DecoupledLionW
from composer_ext.optim.options import OptimizerConfig

_OPTIMIZERS = {"decoupled_adamw": DecoupledAdamW, "decoupled_lionw": DecoupledLionW, "decoupled_sgdw": DecoupledSGDW}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer:
    parameters = dict(model.named_parameters())
    for pattern in config.disable_grad:
        for name in _matching(pattern, parameters, "disable_grad"):
            parameters[name].requires_grad_(False)
    if config.name == "adam_mini":
        from composer_ext.optim.adam_mini import AdamMini

        return AdamMini(model, **config.keywords)

    groups: list[dict[str, Any]] = []
    for group in config.param_groups:
        names = _matching(group.param_str_match, parameters, "param_groups")
        groups.append({"params": [parameters.pop(name) for name in names], **group.keywords})
    rest = [{"params": list(parameters.values())}] if parameters else []
    return _OPTIMIZERS[config.name](rest + groups, **config.keywords)


def _matching(pattern: str, names: Iterable[str], key: str) -> list[str]:
    if matches := [name for name in names if re.search(pattern, name)]:
        return matches
    raise ComposerExtError(
        f"`{pattern}` under optimizer.{key} matches no parameter.",
        f"It is a regular expression, searched for in names such as `{next(iter(names), '')}`, "
        "less those that an earlier group took.",
        "Correct or remove it.",
        id="parameter-pattern-unmatched",
    )
