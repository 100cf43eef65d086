"""Swap the blocks' linear layers for a backend's, keeping their Parameters and state-dict keys."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from torch import nn

from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.fp8.backend import Backend
from composer_ext.core.options import Options
from composer_ext.core.selectors import match_globs, select
from composer_ext.errors import ComposerExtError


@dataclass
class Conversion:
    layers: dict[str, nn.Module] = field(default_factory=dict)
    # The reason, for each linear layer left out.
    skipped: dict[str, str] = field(default_factory=dict)
    native: bool = False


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


def convert(model: nn.Module, blocks: Mapping[str, nn.Module], backend: Backend) -> Conversion:
    options = backend.options
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded = _within(modules, match_globs(options.exclude, modules, "fp8.exclude"))
    in_bf16 = _within(modules, {list(blocks)[index] for index in select(options.bf16_blocks, len(blocks))})
    in_blocks = _within(modules, set(blocks))
    model.register_load_state_dict_pre_hook(_reconcile_extra_state)
    if not backend.abilities.is_fp8:
        return Conversion()

    result = Conversion(native=any(backend.is_native(module) for module in in_blocks))
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in model.named_modules():
        native = backend.is_native(layer)
        if not (native or isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"):
            continue
        if layer in excluded:
            reason = "matched by `exclude`"
        elif layer in in_bf16:
            reason = "in `bf16_blocks`"
        elif native:
            reason = _misfit(layer, options.recipe)
        elif layer not in in_blocks:
            reason = "outside the blocks"
        elif result.native:
            reason = "the model has TE layers of its own, and is taken as it is"
        else:
            reason = _unconvertible(layer) or _misfit(layer, options.recipe)
        if native:
            backend.adopt(layer, in_fp8=not reason)
        if reason:
            result.skipped[name] = reason
        elif native:
            result.layers[name] = layer
        elif isinstance(layer, nn.Linear):
            result.layers[name] = replacements[layer] = _carry_over(layer, backend.convert(layer))
    if not result.layers:
        reasons = "; ".join(f"{count} x {reason}" for reason, count in Counter(result.skipped.values()).items())
        raise ComposerExtError(
            "FP8 was asked for, but no layer would run in it.",
            f"Every linear layer was left out: {reasons}." if reasons else "The blocks have no nn.Linear.",
            "Change what leaves them out, or set `fp8.backend: none` to checkpoint without FP8.",
            id="no-fp8-layer",
        )
    for name, layer in modules.items():
        if layer in replacements:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, replacements[layer])
    return result


def _within(modules: Mapping[str, nn.Module], names: set[str]) -> set[nn.Module]:
    return {inner for name in names for inner in modules[name].modules()}


def _unconvertible(layer: nn.Module) -> str:
    if not isinstance(layer, nn.Linear):
        return "Conv1D, which stores its weight transposed"
    if type(layer) is not nn.Linear or "forward" in vars(layer) or "weight" not in dict(layer.named_parameters()):
        return f"a customised {type(layer).__name__}, whose behaviour a swap would lose"
    return ""


def _misfit(layer: nn.Module, recipe: str) -> str:
    tile = alignment(recipe)
    odd = any(size % tile for weight in layer.parameters() if weight.dim() == 2 for size in weight.shape)
    return f"a width is not a multiple of {tile}" if odd else ""


def _carry_over(old: nn.Module, new: nn.Module) -> nn.Module:
    """Hooks, the training flag and marks such as llm-foundry's `_fused` belong to the layer, not to its class."""
    blank = vars(nn.Module())
    own = {"_parameters", "_modules"} | (vars(new).keys() - blank.keys())
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    return new


def _reconcile_extra_state(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Stock TE layers save an `_extra_state` key and others don't. Weights load either way."""
    for name, module in model.named_modules(remove_duplicate=False):
        key = f"{prefix}{name}._extra_state".replace("_fsdp_wrapped_module.", "")
        if "set_extra_state" in vars(module):  # An adopted TE layer, which ignores the value.
            state_dict.setdefault(key, None)
        elif type(module).set_extra_state is nn.Module.set_extra_state:
            state_dict.pop(key, None)
