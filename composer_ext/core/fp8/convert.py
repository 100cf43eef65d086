"""Choose the layers that run in FP8, and swap them for a backend's, keeping their Parameters and state-dict keys."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from torch import nn

from composer_ext.compat.layers import extra_state_key
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fp8.converters import Converter, LinearLayers, NativeLayers, OtherMatrices, matrices
from composer_ext.core.options import Options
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
    in_bf16 = _within(modules, {list(blocks)[index] for index in select(options.bf16_blocks, len(blocks))})
    in_blocks = _within(modules, set(blocks))
    if not backend.abilities.is_fp8:
        return Conversion()

    result = Conversion(native=any(backend.is_native(module) for module in in_blocks))
    converters = [NativeLayers(backend), LinearLayers(backend, in_blocks, result.native), OtherMatrices(in_blocks)]
    for name, module in model.named_modules():
        if (converter := next((converter for converter in converters if converter.matches(module)), None)) is None:
            continue
        result.converters[name] = converter
        if module in excluded:
            result.skipped[name] = "matched by `exclude`"
        elif module in in_bf16:
            result.skipped[name] = "in `bf16_blocks`"
        elif reason := converter.reason_to_skip(module):
            result.skipped[name] = reason
        else:
            result.layers[name] = module
    if not result.layers:
        reasons = "; ".join(f"{count} x {reason}" for reason, count in Counter(result.skipped.values()).items())
        raise ComposerExtError(
            "FP8 was asked for, but no layer would run in it.",
            f"Every layer was left out: {reasons}." if reasons else "The blocks have no nn.Linear.",
            "Change what leaves them out, or set `fp8.backend: none` to checkpoint without FP8.",
            id="no-fp8-layer",
        )
    result.share_in_fp8 = _weights(in_blocks & {*result.layers.values()}) / max(_weights(in_blocks), 1)
    return result


def convert(model: nn.Module, conversion: Conversion) -> None:
    model.register_load_state_dict_pre_hook(_reconcile_extra_state)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, converter in conversion.converters.items():
        if name in conversion.layers:
            module = conversion.layers[name]
            conversion.layers[name] = replacements[module] = converter.convert(module)
        else:
            converter.leave(model.get_submodule(name))
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if replacements.get(module, module) is not module:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, replacements[module])


def _within(modules: Mapping[str, nn.Module], names: set[str]) -> set[nn.Module]:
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
