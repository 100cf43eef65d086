"""Layers that could run in FP8 and by default do not, known by their role or shape. `fp8.include` overrules this."""

from collections.abc import Collection, Iterator, Mapping

from torch import nn

from composer_ext.compat.hf_peft import adapter_parts
from composer_ext.core.experts import Mixture

# Casting a wide input takes longer than FP8 saves on so few outputs. The ratio spares models that are small throughout.
_NARROW, _RATIO = 128, 16


def better_without_fp8(in_blocks: Collection[nn.Module], mixtures: Mapping[str, Mixture]) -> dict[nn.Module, str]:
    """Each such module, with the reason."""
    layers = [module for module in in_blocks if isinstance(module, nn.Linear)]
    reasons: dict[nn.Module, str] = {layer: "too narrow to gain" for layer in layers if _is_narrow(layer)}
    for module in in_blocks:
        reasons |= dict.fromkeys(_adapters(module), "an adapter, too narrow to gain")
    for mixture in mixtures.values():
        gates = [child for child in mixture.module.children() if getattr(child, "out_features", 0) == 1]
        reasons |= dict.fromkeys(gates, "a gate")
        reasons |= dict.fromkeys(mixture.router.modules(), "a router, whose choices rounding would change")
    return reasons


def _is_narrow(layer: nn.Linear) -> bool:
    narrow, wide = sorted((layer.in_features, layer.out_features))
    return narrow <= _NARROW and narrow * _RATIO <= wide


def _adapters(module: nn.Module) -> Iterator[nn.Module]:
    """peft's, or a pair of trained layers that leads around the module's one frozen matrix."""
    yield from (inner for part in adapter_parts(module) for inner in part.modules())
    owners = [module, *module.children()]
    weights = {owner: it for owner in owners for it in owner.parameters(recurse=False) if it.dim() == 2}
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    pair = [owner for owner, weight in weights.items() if weight.requires_grad and isinstance(owner, nn.Linear)]
    if len(frozen) == 1 and len(pair) == 2:
        for first, second in (pair, pair[::-1]):
            around = (second.out_features, first.in_features) == frozen[0].shape
            if around and first.out_features == second.in_features:
                yield from pair
