"""Experts in a list of modules, as in transformers 4, whose loop over them is replaced.

There is no hook for that, so the module that holds the list gets another method. Which one, and which layer of an
expert is its gate, is found by comparing small replicas with the original.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.compat import experts as compat
from composer_ext.compat.modules import shallow_copy
from composer_ext.core.experts import Mixture
from composer_ext.core.fusion.replica import replicate
from composer_ext.core.grouped.compare import INNER_WIDTH, TOKENS, agree
from composer_ext.core.grouped.layer import ATTRIBUTE, GroupedExperts, Projection, Stage
from composer_ext.core.recompute.choices import same_choices
from composer_ext.core.recompute.tensors import take_tensors

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Parts:
    """The names of a gated expert's children."""

    gate: str
    up: str
    down: str
    activation: str


@dataclass(frozen=True)
class _SoftmaxRouting:
    router: str
    top_k: int
    renormalizes: bool


class ListedExperts(GroupedExperts):
    def __init__(self, count: int, parts: _Parts, routing: _SoftmaxRouting | None) -> None:
        """With no `routing`, the module routes by itself and has the loop in a method of its own."""
        super().__init__(count)
        self.parts, self.routing = parts, routing

    def install(self, module: Any) -> None:
        super().install(module)
        name, method = ("forward", forward) if self.routing else (compat.LOOP_METHOD, moe)
        vars(module)[name] = MethodType(method, module)

    def projection(self, module: Any, stage: Stage) -> Projection:
        names = (self.parts.gate, self.parts.up) if stage == "up" else (self.parts.down,)
        return Projection([getattr(expert, name).weight for expert in module.experts for name in names], None)

    def activate(self, module: Any, hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, dim=-1)
        return getattr(module.experts[0], self.parts.activation)(gate) * up


# These two are named as the methods that they replace, by which a pickled module finds its class's own again.
def moe(module: Any, hidden_states: Tensor, topk_indices: Tensor, topk_weights: Tensor) -> Tensor:
    return getattr(module, ATTRIBUTE).run(module, hidden_states, topk_indices, topk_weights)


def forward(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Mixtral's way, which most families share. The router's logits are returned for the auxiliary loss."""
    experts = getattr(module, ATTRIBUTE)
    routing = experts.routing
    if module.training and (jitter := compat.jitter(module)):
        # In place, as in transformers: MiniMax's residual is this same tensor.
        hidden_states *= torch.empty_like(hidden_states).uniform_(1 - jitter, 1 + jitter)
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = getattr(module, routing.router)(tokens)
    weights, choices = same_choices(torch.topk, logits.softmax(-1, dtype=torch.float32), routing.top_k)
    if routing.renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    output = compat.add_shared_expert(module, tokens, experts.run(module, tokens, choices, weights))
    return output.reshape(hidden_states.shape), logits


def match_list(mixture: Mixture) -> ListedExperts | str:
    """The grouped form in which a narrow replica gives the original's result. Otherwise the reason."""
    module: Any = mixture.module
    (experts,) = mixture.experts.values()
    # A sample can't show all that unknown code does, such as dropping tokens past a capacity.
    if not compat.is_from_transformers(module) or getattr(module, "experts", None) is not experts or not mixture.top_k:
        return "the loop over them is the model's own code"
    children = dict(module.experts[0].named_children())
    layers = {name: child for name, child in children.items() if type(child) is nn.Linear and child.bias is None}
    others = [name for name in children if name not in layers]
    if len(layers) != 3 or len(others) != 1 or len([*module.experts[0].parameters()]) != 3:
        return "an expert is not three plain nn.Linear around an activation"
    width = next(weight.shape[1] for weight in mixture.router.parameters() if weight.dim() == 2)
    for parts in (_Parts(gate, up, down, others[0]) for gate, up, down in permutations(layers)):
        if layers[parts.gate].weight.shape != layers[parts.up].weight.shape or layers[parts.up].in_features != width:
            continue
        original: Any = replicate(_narrowed(module, parts, width), _CPU, matrices=True)
        try:
            original.experts[0](torch.randn(TOKENS, width))
        except RuntimeError:  # Where all three matrices are square, only this shows which is the last.
            continue
        for routing in _routings(mixture):
            grouped = copy.deepcopy(original)
            ListedExperts(mixture.count, parts, routing).install(grouped)
            if agree(original, grouped, (torch.randn(1, TOKENS, width),)):
                matched = ListedExperts(mixture.count, parts, routing)
                matched.skips_idle = _skips_idle(original, width)
                return matched
    return "they are routed in a way of their own"


def _skips_idle(replica: Any, width: int) -> bool:
    """Mixtral's loop skips an expert that has no token. OLMoE's runs it on no rows, which gives it zeros."""
    outputs, _ = take_tensors(replica(torch.randn(1, 1, width)))
    outputs[0].sum().backward()
    return any(parameter.grad is None for parameter in replica.experts.parameters())


def _routings(mixture: Mixture) -> Iterator[_SoftmaxRouting | None]:
    if hasattr(mixture.module, compat.LOOP_METHOD):
        yield None
    elif mixture.top_k:
        for renormalizes in (True, False):
            yield _SoftmaxRouting(mixture.router_name.rpartition(".")[2], mixture.top_k, renormalizes)


def _narrowed(module: Any, parts: _Parts, width: int) -> nn.Module:
    narrow = shallow_copy(module)
    narrow.experts = nn.ModuleList(map(shallow_copy, module.experts))
    for expert in narrow.experts:
        for name in (parts.gate, parts.up):
            setattr(expert, name, nn.Linear(width, INNER_WIDTH, bias=False, device="meta"))
        setattr(expert, parts.down, nn.Linear(INNER_WIDTH, width, bias=False, device="meta"))
    return narrow
