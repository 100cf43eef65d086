"""Which modules are FSDP units. A unit's weights are gathered together, just before its forward."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

from composer_ext.core.blocks import is_list
from composer_ext.core.experts import find_mixtures
from composer_ext.core.options import Options
from composer_ext.core.selectors import match_globs, select
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.fsdp_options import FSDPSettings

Modules = Mapping[str, nn.Module]


def choose_units(
    model: nn.Module, blocks: Modules, options: Options | None, settings: FSDPSettings
) -> tuple[dict[str, nn.Module], set[str]]:
    """The units by name, and the names of those that stay gathered from their forward to their backward."""
    units = dict(blocks) if options is None or options.fsdp_units is None else named_units(model, blocks, options)
    _refuse_split_ties(model, units)
    if options is None or options.fsdp_reshard is None:
        return units, set() if settings.reshards else set(units)
    picked = select(options.fsdp_reshard, len(blocks))
    resharded = [name for index, name in enumerate(blocks) if index in picked]
    return units, {name for name in units if _enclosing(name, resharded) is None}


def named_units(model: nn.Module, blocks: Modules, options: Options) -> dict[str, nn.Module]:
    """The modules that `fsdp_units` names, among those that have weights."""
    modules = {name: module for name, module in model.named_modules() if next(module.parameters(), None) is not None}
    matched = match_globs(options.fsdp_units or [], modules, "fsdp_units")
    units = {name: module for name, module in modules.items() if name in matched}
    experts = [name for mixture in find_mixtures(model, blocks).values() for name in mixture.experts]
    for name, unit in units.items():
        if _enclosing(name, blocks) is None:
            raise _refusal(
                name,
                "It is not in a block. The embeddings, the final norm and the head stay in the root unit, "
                "because a loss or a tied head may read their weights without calling them.",
                "Name blocks, or modules inside blocks.",
            )
        if type(unit).forward is nn.Module.forward:
            raise _refusal(name, "It has no forward, before which FSDP could gather it.", "Name its members.")
        if (group := _enclosing(name, experts)) and is_list(model.get_submodule(group)):
            raise _refusal(
                name,
                "A rank runs only the experts that its own tokens go to, and all ranks must gather a unit together.",
                f"Name the layer around the experts, `{group.rpartition('.')[0]}`.",
            )
        if name not in blocks and options.compile_keywords is not None:
            raise _refusal(
                name,
                "It is inside a compiled block, and FSDP's hooks would break the block's graph.",
                "Make whole blocks the units, or set `compile: false`.",
            )
    return units


def _refuse_split_ties(model: nn.Module, units: Iterable[str]) -> None:
    """Each unit makes a shard of its own, so a weight in two units would become two weights."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    for first, *others in names.values():
        for other in others:
            if (here := _enclosing(first, units)) != (there := _enclosing(other, units)):
                raise _refusal(
                    str(here or there),
                    f"`{first}` and `{other}` are one tied weight, and would be in different units.",
                    "Set fp8_ckpt's `fsdp_units` so that both are in one unit, or neither is in any.",
                )


def _enclosing(name: str, candidates: Iterable[str]) -> str | None:
    """The innermost candidate that is `name` or holds it."""
    return max((outer for outer in candidates if f"{name}.".startswith(f"{outer}.")), key=len, default=None)


def _refusal(name: str, cause: str, fix: str) -> ComposerExtError:
    return ComposerExtError(f"`{name}` can't be an FSDP unit.", cause, fix, id="fsdp-unit")
