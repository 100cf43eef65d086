"""The shapes of the layers that are meant for FP8."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from composer_ext.core.options import FP8Options
from composer_ext.core.selectors import match_globs, select
from composer_ext.environment.run_spec import Layer

Widths = dict[str, tuple[int, int]]

_IN_BLOCK = re.compile(r"((?:.*?\.)??[0-9]+)\.(.+)")


def linears_of(modules: Iterable[tuple[str, Any]]) -> Widths:
    """The widths of those named modules that are linear layers, torch's or TE's."""
    found = {name: (getattr(module, "in_features", 0), getattr(module, "out_features", 0)) for name, module in modules}
    return {name: widths for name, widths in found.items() if all(widths)}


def candidates_of(model: Any) -> Widths:
    """The linear layers converted by default: no router, adapter or wrapper. A layer's experts count as one."""
    from composer_ext.compat.hf_peft import adapter_parts  # These import torch.
    from composer_ext.core.experts import find_mixtures
    from composer_ext.core.fp8.roles import better_without_fp8

    modules, mixtures = dict(model.named_modules()), find_mixtures(model)
    experts = {}
    skipped: set[object] = set()
    for mixture in mixtures.values():
        for name, group in mixture.experts.items():
            outputs, inputs = next(weight for weight in group.parameters() if weight.dim() > 1).shape[-2:]
            experts[name] = inputs, mixture.count * outputs
            skipped.update(group.modules())
    modules = {name: module for name, module in modules.items() if module not in skipped}
    skipped = {*better_without_fp8([*modules.values()], mixtures), *filter(adapter_parts, modules.values())}
    return linears_of((name, module) for name, module in modules.items() if module not in skipped) | experts


def chosen(linears: Widths, options: FP8Options, other_modules: Iterable[str] | None = None) -> tuple[Layer, ...]:
    """The layers in numbered blocks that `options` leave in FP8.

    Only with `other_modules` is every name known, so that a glob that matches none is an error.
    """
    places = {name: match for name in linears if (match := _IN_BLOCK.fullmatch(name))}
    blocks = list(dict.fromkeys(match[1] for match in places.values()))
    excluded = {blocks[index] for index in select(options.bf16_blocks, len(blocks))}
    names = dict.fromkeys(outer for name in [*(other_modules or ()), *linears] for outer in _enclosing(name))
    excluded |= match_globs(
        options.exclude, [*names, *(options.exclude if other_modules is None else ())], "fp8.exclude"
    )
    kept = Counter(
        (match[2], *linears[name]) for name, match in places.items() if excluded.isdisjoint(_enclosing(name))
    )
    return tuple(Layer(*layer, count) for layer, count in kept.items())


def _enclosing(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
