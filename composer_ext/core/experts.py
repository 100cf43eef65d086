"""Find a model's mixtures of experts by their structure, which needs no weights and no forward.

Experts are a list of modules of one shape, or parameters that stack one matrix for each expert. What makes them a
mixture is a router beside them: a module that gives one score to each.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from composer_ext.core.blocks import find_blocks, is_list
from composer_ext.errors import ComposerExtError

# No shape tells how many experts a token goes to. Models and their configs state it under one of these names.
_TOP_K = ("top_k", "topk", "moe_top_k", "moe_topk", "num_experts_per_tok", "top_k_experts", "k")
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)


@dataclass(frozen=True)
class Mixture:
    """One layer's routed experts. Shared experts, which see every token, are ordinary layers and no part of it."""

    module: nn.Module
    """The nearest module that holds both the router and the experts."""
    router_name: str
    router: nn.Module
    experts: dict[str, nn.Module]
    """By name in the model: a list of experts, or the modules whose parameters have the expert as first axis."""
    count: int
    top_k: int | None
    """How many experts each token goes to. None where the model does not say."""

    def parameters(self) -> list[nn.Parameter]:
        """Those of the experts, without the router's."""
        return list(nn.ModuleList(self.experts.values()).parameters())


def find_mixtures(model: nn.Module, blocks: Mapping[str, nn.Module] | None = None) -> dict[str, Mixture]:
    """The mixtures inside the model's blocks, by the name of their `module`."""
    if blocks is None:
        try:
            blocks = find_blocks(model)
        except ComposerExtError:  # With no repeated module, the model is its only block.
            blocks = {"": model}
    mixtures: dict[str, Mixture] = {}
    for block_name, block in blocks.items():
        modules = dict(block.named_modules(prefix=block_name))
        counts = {name: count for name, module in modules.items() if (count := _count_experts(module))}
        # Shared experts may be stacked too, beside the routed ones. They are fewer.
        for name, count in sorted(counts.items(), key=lambda item: -item[1]):
            module = modules[name]
            for parent, routers in _neighbours(name, block_name, modules):
                if routers := {key: other for key, other in routers.items() if _scores(other, count)}:
                    # An attention or a shared expert may have a width that equals the count, but is larger.
                    router_name = min(routers, key=lambda key: _size(routers[key].parameters()))
                    router = routers[router_name]
                    top_k = _stated_top_k([modules[parent], *router.modules(), module, model])
                    mixture = Mixture(modules[parent], router_name, router, {}, count, top_k)
                    if mixtures.setdefault(parent, mixture).count == count:
                        mixtures[parent].experts[name] = module
                    break
    return mixtures


def _count_experts(module: nn.Module) -> int:
    """How many experts the module would be if it had a router, or 0."""
    if is_list(module):
        shapes = [[parameter.shape for parameter in child.parameters()] for child in module.children()]
        alike = len(shapes) > 1 and all(other == shapes[0] for other in shapes)
        return len(shapes) if alike and any(len(shape) == 2 for shape in shapes[0]) else 0
    own = [parameter.shape for parameter in module.parameters(recurse=False)]
    if stacks := [shape[0] for shape in own if len(shape) == 3 and min(shape) > 1]:
        return 0 if isinstance(module, _CONVOLUTIONS) else min(stacks)
    # DBRX joins its experts' matrices along their rows.
    count = getattr(module, "moe_num_experts", 0)
    return count if count and own and all(shape[0] > count and shape[0] % count == 0 for shape in own) else 0


def _neighbours(name: str, top: str, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, dict[str, nn.Module]]]:
    """Each ancestor up to `top`, the nearest first, with its other children. A wrapper may lie around the experts."""
    while name != top:
        parent, _, own = name.rpartition(".")
        children = modules[parent].named_children()
        yield parent, {f"{parent}.{key}".lstrip("."): child for key, child in children if key != own}
        name = parent


def _scores(module: nn.Module, count: int) -> bool:
    """Whether it has an output for each expert. One that also scores experts with no weights states its top k."""
    if any(map(_count_experts, module.modules())):
        return False
    rows = [parameter.shape[0] for parameter in module.parameters() if parameter.dim() == 2]
    return count in rows or (any(size > count for size in rows) and hasattr(module, "top_k"))


def _stated_top_k(modules: list[nn.Module]) -> int | None:
    stated = [getattr(module, name, None) for module in modules for name in _TOP_K]
    # A config's own `top_k` is for sampling.
    configs = [getattr(module, "config", None) for module in modules]
    stated += [getattr(config, name, None) for config in configs for name in _TOP_K if name != "top_k"]
    return next((value for value in stated if type(value) is int and value > 0), None)


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
