"""The private names by which a block is replicated, and its hooks and recomputes are noticed."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

# The planner matches blocks while its fake tensors are in force, and a match needs values.
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

# FSDP, checkpoints and the compiler find tensors in a container through this registry.
from torch.utils._pytree import register_pytree_node

__all__ = [
    "call_hooks",
    "children_with_repeats",
    "hook_tables",
    "in_backward",
    "register_pytree_node",
    "use_plain_kernels",
    "without_dispatch_modes",
]


def in_backward() -> bool:
    """Only a recompute runs a layer during backward, and torch has no public way to tell."""
    return torch._C._current_graph_task_id() != -1


def children_with_repeats(module: nn.Module) -> list[nn.Module | None]:
    """`children` gives a module once, even if it is there under two names."""
    return list(module._modules.values())


def hook_tables(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    """torch can add and remove a module's hooks, but not list them."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def call_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """What a call of this module runs beside its forward and backward, with the hooks set for all modules."""
    for_all = (
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    )
    return [hook for table in (*hook_tables(module), *for_all) for hook in table.values()]


def use_plain_kernels(module: nn.Module, home: ModuleType) -> None:
    """Make a replica's attention and experts run in fp32 on any device. `home` defines its class."""
    config: Any = vars(module).get("config")
    if hasattr(config, "_attn_implementation"):  # transformers has a public setter only for whole models.
        config._attn_implementation = "eager"
    if hasattr(config, "_experts_implementation"):  # From transformers 5.
        config._experts_implementation = "eager"
    if home.__name__.startswith("llmfoundry.") and "attn_fn" in vars(module):
        vars(module).update(attn_impl="torch", attn_fn=home.scaled_multihead_dot_product_attention)
