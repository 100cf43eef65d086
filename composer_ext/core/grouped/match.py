"""Decide which of a model's mixtures can run through grouped matmuls."""

import copy
from collections.abc import Hashable, Mapping

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from composer_ext.compat import experts as compat
from composer_ext.compat.fusion import hook_tables
from composer_ext.core.blocks import is_list
from composer_ext.core.experts import Mixture
from composer_ext.core.fusion.match import block_kind
from composer_ext.core.fusion.replica import leaving_no_trace
from composer_ext.core.fusion.settings import settings_of
from composer_ext.core.grouped.layer import GroupedExperts
from composer_ext.core.grouped.lists import match_list
from composer_ext.core.grouped.stacks import match_stack
from composer_ext.errors import ComposerExtError, first_line, warn

_CPU = torch.device("cpu")


def match_experts(mixtures: Mapping[str, Mixture]) -> dict[str, GroupedExperts | str]:
    """For the experts of each mixture, by their name: their grouped form, or why they have none. Changes nothing."""
    known: dict[Hashable, GroupedExperts | str] = {}
    matches: dict[str, GroupedExperts | str] = {}
    for mixture in mixtures.values():
        for name, experts in mixture.experts.items():
            if reason := _ruled_out(mixture, experts):
                matches[name] = reason
                continue
            owner = owner_of(mixture, experts)
            kind = block_kind(owner), tuple(settings_of(owner).items()), tuple(settings_of(mixture.router).items())
            if kind not in known:
                known[kind] = _match(mixture, experts)
            matches[name] = copy.copy(known[kind])
    return matches


def owner_of(mixture: Mixture, experts: nn.Module) -> nn.Module:
    """The module whose code runs these experts."""
    return mixture.module if is_list(experts) else experts


def report_bypassed(name: str, experts: nn.Module) -> None:
    """Grouped matmuls read the weights of listed experts and call none of their modules. Say what that leaves out."""
    if not is_list(experts):
        return
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in experts.modules()):
        raise ComposerExtError(
            f"The experts in `{name}` can't be FSDP units of their own.",
            "They run together, and an expert that one rank had no tokens for would leave the others waiting.",
            "Name the block, or the module that holds the experts and their router, under `fsdp_units`.",
            id="experts-as-units",
        )
    if _has_hooks(experts):
        warn(
            "Hooks on single experts will not fire, because all of a layer's experts run together. "
            "Register them before the Trainer is built, which keeps the model's own loop.",
            id="expert-hooks-skipped",
        )


def _ruled_out(mixture: Mixture, experts: nn.Module) -> str:
    if not is_list(experts):
        return "" if compat.takes_implementations(experts) else "they have no hook for another implementation"
    if len(mixture.experts) > 1:
        return "the loop over them is the model's own code"
    if _has_hooks(experts) or any("forward" in vars(module) for module in (mixture.module, *experts.modules())):
        return "they have hooks, or a patched forward"
    if len({repr(expert) for expert in experts.children()}) > 1:
        return "they are not all alike"
    return ""


def _has_hooks(experts: nn.Module) -> bool:
    return any(table for module in experts.modules() for table in hook_tables(module))


def _match(mixture: Mixture, experts: nn.Module) -> GroupedExperts | str:
    with leaving_no_trace(_CPU), torch.autocast("cpu", enabled=False), _CPU:
        try:
            return match_list(mixture) if is_list(experts) else match_stack(experts, mixture.count)
        except Exception as error:  # The model's code, on an input that we have guessed.
            return f"a replica of them does not run ({first_line(error)})"
