"""Choose the layers that run in FP8, and swap them for a backend's, keeping their Parameters and state-dict keys."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from torch import nn

from composer_ext.compat.experts import chosen_implementation
from composer_ext.compat.layers import extra_state_key
from composer_ext.core.blocks import is_list
from composer_ext.core.experts import Mixture, find_mixtures
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fp8.converters import Converter, Experts, LinearLayers, NativeLayers, OtherMatrices, matrices
from composer_ext.core.fp8.roles import better_without_fp8
from composer_ext.core.grouped.layer import GroupedExperts
from composer_ext.core.grouped.match import match_experts, owner_of
from composer_ext.core.options import Options
from composer_ext.core.recompute.choices import keep_choices
from composer_ext.core.selectors import match_globs, select
from composer_ext.errors import ComposerExtError


@dataclass
class Conversion:
    """What `choose_layers` decided. `convert` then puts the converted layers in `layers`."""

    layers: dict[str, nn.Module] = field(default_factory=dict)
    converters: dict[str, Converter] = field(default_factory=dict)
    # The reason, for each module that has a weight matrix and stays out of FP8.
    skipped: dict[str, str] = field(default_factory=dict)
    native: bool = False
    # Of the weights in the blocks' matrices.
    share_in_fp8: float = 0.0
    mixtures: dict[str, Mixture] = field(default_factory=dict)
    # The experts that run through grouped matmuls, in FP8 or not. They are not among `layers`.
    experts: dict[str, GroupedExperts] = field(default_factory=dict)
    # The reason, for the experts that run through the model's own code.
    ungrouped: dict[str, str] = field(default_factory=dict)

    def names_in_fp8(self) -> list[str]:
        return [name for name in self.converters if name not in self.skipped]


def load_backend(options: Options, precision_config: Mapping[str, Any] | None = None) -> Backend:
    try:
        implementation = resolve_name(options.fp8.abilities.implementation)
    except Exception as error:  # A broken install raises all sorts.
        raise ComposerExtError(
            f"`backend: {options.fp8.backend}` can't be imported.",
            f"{type(error).__name__}: {error}",
            "`composer-ext check` says how to mend the install. Or choose another `fp8.backend`.",
            id="backend-import",
        ) from error
    return implementation(options, precision_config)


def choose_layers(model: nn.Module, blocks: Mapping[str, nn.Module], backend: Backend) -> Conversion:
    """Changes nothing. The first converter that matches a module decides on it."""
    options = backend.options
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded = _within(modules, match_globs(options.exclude, modules, "fp8.exclude"))
    included = {glob: _within(modules, match_globs([glob], modules, "fp8.include")) for glob in options.include}
    in_bf16 = _within(modules, {list(blocks)[index] for index in select(options.bf16_blocks, len(blocks))})
    in_blocks = _within(modules, blocks)
    result = Conversion(mixtures=find_mixtures(model, blocks))
    _group_experts(result, modules, excluded if backend.abilities.is_fp8 else set())
    if backend.abilities.is_fp8:
        by_user = dict.fromkeys(in_bf16, "in `bf16_blocks`") | dict.fromkeys(excluded, "matched by `exclude`")
        by_role = better_without_fp8(in_blocks, result.mixtures)
        by_role = {module: by_role[module] for module in by_role.keys() - set().union(*included.values())}
        _decide(result, model, backend, in_blocks, by_user, by_role)
        in_fp8 = _within(modules, result.names_in_fp8())
        _require_effect(result, in_fp8, included, modules)
        result.share_in_fp8 = _weights(in_blocks & in_fp8) / max(_weights(in_blocks), 1)
    for name in result.experts.keys() - result.names_in_fp8():
        if chosen := chosen_implementation(modules[name]):
            del result.experts[name]
            result.ungrouped[name] = f"transformers was asked for `{chosen}`"
    return result


def convert(model: nn.Module, conversion: Conversion) -> None:
    model.register_load_state_dict_pre_hook(_reconcile_extra_state)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, converter in conversion.converters.items():
        module = model.get_submodule(name)
        if name in conversion.skipped:
            converter.leave(module)
            continue
        replacements[module] = converter.convert(module)
        if name in conversion.layers:
            conversion.layers[name] = replacements[module]
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if replacements.get(module, module) is not module:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, replacements[module])
    for mixture in conversion.mixtures.values():
        if type(mixture.router) is not nn.Linear:
            keep_choices(mixture.router)
        elif mixture.experts.keys() & conversion.ungrouped.keys():  # It gives only scores, and the model picks.
            keep_choices(mixture.module)
        for name in mixture.experts.keys() & conversion.experts.keys():
            conversion.experts[name].install(owner_of(mixture, mixture.experts[name]))


def _group_experts(result: Conversion, modules: Mapping[str, nn.Module], excluded: set[nn.Module]) -> None:
    for name, match in match_experts(result.mixtures).items():
        if isinstance(match, str):
            result.ungrouped[name] = match
        elif is_list(modules[name]) and len({it in excluded for it in modules[name].modules() if matrices(it)}) > 1:
            result.ungrouped[name] = "`exclude` matches only some of their layers"
        else:
            result.experts[name] = match


def _decide(
    result: Conversion,
    model: nn.Module,
    backend: Backend,
    in_blocks: set[nn.Module],
    by_user: Mapping[nn.Module, str],
    by_role: Mapping[nn.Module, str],
) -> None:
    """`by_user` and `by_role` have the reasons to leave out a module that could be converted."""
    result.native = any(backend.is_native(module) for module in in_blocks)
    grouped = {model.get_submodule(name): experts for name, experts in result.experts.items()}
    within_grouped = {inner for module in grouped for inner in module.modules()} - grouped.keys()
    ungrouped = {inner: why for name, why in result.ungrouped.items() for inner in model.get_submodule(name).modules()}
    converters = [
        Experts(backend, grouped),
        NativeLayers(backend),
        LinearLayers(backend, in_blocks, result.native, ungrouped),
        OtherMatrices(in_blocks, ungrouped),
    ]
    for name, module in model.named_modules():
        converter = next((converter for converter in converters if converter.matches(module)), None)
        if converter is None or module in within_grouped:
            continue
        result.converters[name] = converter
        # Globs that match every layer of a list of experts leave out the list.
        holder = next(filter(matrices, module.modules()), module)
        if reason := by_user.get(holder) or by_role.get(module) or converter.reason_to_skip(module):
            result.skipped[name] = reason
        elif module not in grouped:
            result.layers[name] = module


def _require_effect(
    result: Conversion,
    in_fp8: set[nn.Module],
    included: Mapping[str, set[nn.Module]],
    modules: Mapping[str, nn.Module],
) -> None:
    if not in_fp8:
        raise ComposerExtError(
            "FP8 was asked for, but no layer would run in it.",
            f"Every layer was left out: {_counted(result.skipped.values())}."
            if result.skipped
            else "The blocks have no nn.Linear.",
            "Change what leaves them out, or set `fp8.backend: none` to checkpoint without FP8.",
            id="no-fp8-layer",
        )
    for glob, matched in included.items():
        if not matched & in_fp8:
            reasons = _counted(reason for name, reason in result.skipped.items() if modules[name] in matched)
            raise ComposerExtError(
                f"`{glob}` under fp8.include would put no layer in FP8.",
                f"What it matches is left out: {reasons}." if reasons else "What it matches has no layer to convert.",
                "Remove it. It overrules only the choice for routers, gates, adapters and narrow layers.",
                id="include-unused",
            )


def _counted(reasons: Iterable[str]) -> str:
    return "; ".join(f"{count} x {reason}" for reason, count in Counter(reasons).items())


def _within(modules: Mapping[str, nn.Module], names: Iterable[str]) -> set[nn.Module]:
    return {inner for name in names for inner in modules[name].modules()}


def _weights(modules: Collection[nn.Module]) -> int:
    return sum(matrix.numel() for matrix in {matrix for module in modules for matrix in matrices(module).values()})


def _reconcile_extra_state(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Stock TE layers save an `_extra_state` key and others don't. Weights load either way."""
    for name, module in model.named_modules(remove_duplicate=False):
        key = extra_state_key(f"{prefix}{name}")
        if "set_extra_state" in vars(module):  # An adopted TE layer, which ignores the value.
            state_dict.setdefault(key, None)
        elif type(module).set_extra_state is nn.Module.set_extra_state:
            state_dict.pop(key, None)
