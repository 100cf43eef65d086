"""How transformers runs experts: release 5 through a registry of implementations, and release 4 in a loop.

core/grouped compares all that it takes from here with transformers' own result at start-up.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# transformers' implementation that follows all of a module's flags, and runs at any width on any device.
REFERENCE = "batched_mm"
# In transformers 4, DeepSeek-V3 and its relatives have their loop in this method: (tokens, choices, weights).
LOOP_METHOD = "moe"
_OURS = "composer_ext"
# What transformers settles on where the user has asked for nothing.
_DEFAULTS = (None, "auto", "grouped_mm", _OURS)


def is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def takes_implementations(module: Any) -> bool:
    """Whether its class has the decorator `use_experts_implementation`, and all its experts are on this rank."""
    decorated = hasattr(module, "_apply_gate") and {"config", "has_gate", "has_bias", "is_transposed"} <= {
        *vars(module)
    }
    return decorated and not getattr(module, "_is_expert_parallel", False)


def chosen_implementation(module: Any) -> str | None:
    """The implementation that the user has asked transformers for, if any."""
    name = module.config._experts_implementation if takes_implementations(module) else None
    return None if name in _DEFAULTS else name


def register_implementation(function: Callable[..., Tensor]) -> str:
    from transformers.integrations.moe import ExpertsInterface  # type: ignore[import-not-found,unused-ignore]

    ExpertsInterface.register(_OURS, function)
    return _OURS


def select_implementation(module: Any, name: str) -> None:
    """For this module alone. The public setter is for whole models, and would change the config that is saved."""
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = name
    assert module.config._experts_implementation == name


def activate(module: Any, hidden: Tensor) -> Tensor:
    return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # Early releases of transformers 5 lack this flag.


def apply_norm(module: Any, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    return module._apply_post_expert_norm(rows, expert_of_row)


def jitter(module: Any) -> float:
    """In transformers 4, the width of the noise by which Mixtral multiplies its tokens in training."""
    return getattr(module, "jitter_noise", 0)


def add_shared_expert(module: Any, tokens: Tensor, output: Tensor) -> Tensor:
    """In transformers 4, Qwen2-MoE has one, behind a gate."""
    if not hasattr(module, "shared_expert_gate"):
        return output
    return output + torch.sigmoid(module.shared_expert_gate(tokens)) * module.shared_expert(tokens)
