"""What the planner may choose for each block, and the fp8_ckpt settings that make a choice happen."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, get_args

from torch import nn

from composer_ext.core.blocks import parts
from composer_ext.core.experts import find_mixtures
from composer_ext.core.options import Keep, Options
from composer_ext.core.recompute.regions import choose_regions, keep_by_block
from composer_ext.core.selectors import match_globs, select, to_selector
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.units import choose_units
from composer_ext.planner.timeline import inside, short_name
from composer_ext.planner.workload import Workload

# Values of torch.compile's activation_memory_budget. Each costs one more trace of a block.
_SHARES = (0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)


class Recompute(NamedTuple):
    parts: tuple[str, ...] = ()
    keep: Keep = "nothing"
    offloaded: bool = False

    def __str__(self) -> str:
        notes = ([] if self.keep == "nothing" else [f"keep {self.keep}"]) + (["offloaded"] if self.offloaded else [])
        return ", ".join([" + ".join(self.parts) or "none", *notes])


class UnitLayout(NamedTuple):
    units: tuple[str, ...]
    """What follows the block's name in each unit's: "" for the block itself, or such as ".attn"."""
    reshards: bool


class Choice(NamedTuple):
    recompute: Recompute
    layout: UnitLayout


class Choices:
    """A setting that the user gave leaves one entry where there would be several."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        options: Options,
        job: Workload,
        fused: Collection[nn.Module],
    ) -> None:
        self._fused, sharding = fused, job.sharding
        self._model, self._blocks, self._options, self._sharding = model, blocks, options, sharding
        self._names = [*blocks]
        self._mixtures = {mixture.module for mixture in find_mixtures(model, blocks).values()}
        self._given = options.checkpoint.model_fields_set
        self._compiled = options.compile_keywords is not None
        self._uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self._regions = choose_regions(blocks, options.checkpoint) if "targets" in self._given else []
        self._keeps = keep_by_block(options.checkpoint, len(blocks))
        self._offloaded, self._frees_by_offload = select(options.checkpoint.offload, len(blocks)), job.hardware.cuda
        self.chooses_offload = "offload" not in self._given and job.hardware.host_bytes > 0
        adjustable = sharding is not None and sharding.adjustable
        self._chooses_units = adjustable and options.fsdp_units is None
        self._chooses_reshard = adjustable and options.fsdp_reshard is None
        modules = [name for name, _ in model.named_modules()]
        self._matches = cache(lambda glob: match_globs([glob], modules, "fsdp_units"))
        self._given_units = {} if self._chooses_units else self.units(options)

    def units(self, options: Options) -> dict[str, bool]:
        """The units that sharding makes of these options, and whether each reshards after forward."""
        if self._sharding is None:
            return {}
        strategy = FSDPSettings(sharding_strategy="FULL_SHARD" if self._sharding.reshards else "SHARD_GRAD_OP")
        if not self._sharding.adjustable:
            options = options.updated({"fsdp_reshard": None})
        units, kept = choose_units(self._model, self._blocks, options, strategy)
        return {name: name not in kept for name in units}

    def shares(self) -> list[float | None]:
        if "activation_memory_budget" in self._given:
            return [self._options.checkpoint.activation_memory_budget]
        keywords = self._options.compile_keywords
        partitions = keywords is not None and keywords.get("backend") != "eager"
        return [None, *(_SHARES if partitions and self._options.fp8.abilities.traceable else ())]

    def layouts(self, index: int) -> list[UnitLayout]:
        """The first is what a run without a plan has."""
        name, block = self._names[index], self._blocks[self._names[index]]
        if self._sharding is None:
            return [UnitLayout((), False)]
        if self._chooses_units:
            layers = [inner for inner, module in block.named_modules() if isinstance(module, nn.Linear)]
            # As a unit by itself, a layer could not be fused, and an expert would be gathered by some ranks only.
            if any(module in self._fused or module in self._mixtures for module in block.modules()):
                layers = []
            splits = [[""]] if self._compiled else [[""], [*_large_children(block)], layers]
            cuts = [tuple(f".{inner}".rstrip(".") for inner in split if self._untied(block, inner)) for split in splits]
        else:
            cuts = [tuple(unit.removeprefix(name) for unit in self._given_units if inside(unit, name))]
        reshards = [self._sharding.reshards, not self._sharding.reshards][: 2 if self._chooses_reshard else 1]
        if self._sharding.adjustable and not self._chooses_reshard:
            reshards = [index in select(self._options.fsdp_reshard, len(self._names))]
        return [
            UnitLayout(cut, reshard) for cut in dict.fromkeys([cuts[0], *filter(None, cuts)]) for reshard in reshards
        ]

    def choices(self, index: int) -> list[Choice]:
        block = self._blocks[self._names[index]]
        choices = [Choice(recompute, layout) for recompute in self._recomputes(index) for layout in self.layouts(index)]
        # A unit inside a checkpoint is gathered a third time, out of turn, so the planner does not add one there.
        return [c for c in choices if not self._chooses_units or not _unit_in_checkpoint(block, c)]

    def chosen(self, choice: Choice) -> Hashable:
        """The part of a choice that is the planner's to make."""
        return (
            choice.recompute.parts if "targets" not in self._given else None,
            choice.recompute.keep if "keep" not in self._given else None,
            choice.recompute.offloaded if self.chooses_offload else None,
            choice.layout.units if self._chooses_units else None,
            choice.layout.reshards if self._chooses_reshard else None,
        )

    def settings(self, choices: Sequence[Choice], share: float | None) -> dict[str, Any]:
        """What has to be added to the given settings."""
        count = len(choices)
        checkpoint = checkpoint_settings(dict(enumerate(choice.recompute for choice in choices)), count, share)
        checkpoint = {key: value for key, value in checkpoint.items() if key not in self._given}
        settings: dict[str, Any] = {"checkpoint": checkpoint} if checkpoint else {}
        if self._chooses_units and any(choice.layout.units != ("",) for choice in choices):
            units = [name + unit for name, c in zip(self._names, choices, strict=True) for unit in c.layout.units]
            settings["fsdp_units"] = self._globs(units)
        if (
            self._sharding
            and self._chooses_reshard
            and {c.layout.reshards for c in choices} != {self._sharding.reshards}
        ):
            settings["fsdp_reshard"] = to_selector((i for i, c in enumerate(choices) if c.layout.reshards), count)
        return settings

    def _recomputes(self, index: int) -> list[Recompute]:
        options, block = self._options, self._blocks[self._names[index]]
        large = tuple(_large_children(block).values())
        regions: list[tuple[str, ...]] = [(), *((part,) for part in large), large, ("block",)]
        if len(self.shares()) > 1:  # The compiler's own partial recompute is finer, and each trace must compile.
            regions = [(), ("block",)]
        if "targets" in self._given:
            regions = [tuple(region.part for region in self._regions if region.block_index == index)]
        elif index in self._needed_by_given_settings():
            regions = regions[1:]
        keeps: Sequence[Keep] = get_args(Keep)
        if "keep" in self._given:
            keeps = [self._keeps.get(index, "nothing")]
        elif self._compiled and (not options.fp8.abilities.traceable or options.checkpoint.reentrant):
            keeps = ["nothing"]
        elif not options.fp8.abilities.traceable:
            keeps = ["nothing", "attention"]
        recomputes = [Recompute(region, keep if region else "nothing") for region in regions for keep in keeps]
        if "keep" not in self._given:
            recomputes = [r for r in recomputes if r.keep != "attention" or {"block", "attn"} & {*r.parts}]
        # Only a whole block's offload is counted as a saving.
        offloaded = [r._replace(offloaded=True) for r in recomputes if r.parts == ("block",)]
        if self.chooses_offload:
            recomputes += offloaded
        elif index in self._offloaded and self._frees_by_offload:
            recomputes = [r for r in recomputes if r.parts != ("block",)] + offloaded
        return [*dict.fromkeys(recomputes)]

    def _needed_by_given_settings(self) -> set[int]:
        """Blocks that must be checkpointed for a given `keep` or `offload` to apply to anything."""
        checkpoint = self._options.checkpoint
        firsts = (min((i for i, keep in self._keeps.items() if keep == kind), default=0) for kind in checkpoint.kept)
        return {*firsts, *sorted(self._offloaded)[:1]}

    def _untied(self, block: nn.Module, inner: str) -> bool:
        """Whether the module can be a unit: a weight that is used elsewhere too stays in the root."""
        own = Counter(p for _, p in block.get_submodule(inner).named_parameters(remove_duplicate=False))
        return all(self._uses[parameter] == count for parameter, count in own.items())

    def _globs(self, units: list[str]) -> list[str]:
        """A short list that matches these modules and no other."""
        matches, wanted, left, globs = self._matches, {*units}, {*units}, []
        for unit in units:
            if unit in left:
                short = short_name(unit)
                wide = re.sub(r"\.\d+(?=\.)", ".*", short), re.sub(r"\d(?=\.|$)", "?", short, count=1)
                exact = (glob for glob in wide if matches(glob) <= wanted and len(matches(glob)) > 1)
                globs.append(next(exact, short if matches(short) == {unit} else unit))
                left -= matches(globs[-1])
        return globs


def checkpoint_settings(recomputes: Mapping[int, Recompute], count: int, share: float | None) -> dict[str, Any]:
    """The `checkpoint` section for blocks by index, of `count` in all."""
    checkpointed = {index: recompute for index, recompute in recomputes.items() if recompute.parts}
    targets, keeps = defaultdict(list), defaultdict(list)
    for index, recompute in checkpointed.items():
        keeps[recompute.keep].append(index)
        for part in recompute.parts:
            targets[part].append(index)
    by_part = {part: to_selector(indices, count) for part, indices in targets.items()}
    settings: dict[str, Any] = {"targets": by_part if by_part.keys() - {"block"} else by_part.get("block", "none")}
    if kept := {keep: to_selector(indices, count) for keep, indices in keeps.items() if keep != "nothing"}:
        settings["keep"] = kept if len(keeps) > 1 else next(iter(kept))
    if offloaded := [index for index, recompute in checkpointed.items() if recompute.offloaded]:
        settings["offload"] = len(offloaded) == len(checkpointed) or to_selector(offloaded, count)
    if share is not None and len(checkpointed) < len(recomputes):
        settings["activation_memory_budget"] = share
    return settings


def _large_children(block: nn.Module) -> dict[str, str]:
    """The children that have a weight matrix: each one's own name, and its name under `checkpoint.targets`."""
    aliases = {module: alias for alias, module in parts(block).items()}
    return {
        name: aliases[child]
        for name, child in block.named_children()
        if child in aliases and any(parameter.dim() > 1 for parameter in child.parameters())
    }


def _unit_in_checkpoint(block: nn.Module, choice: Choice) -> bool:
    regions = [{"block": block, **parts(block)}[part] for part in choice.recompute.parts]
    within: Collection[nn.Module] = {inner for region in regions for inner in region.modules() if inner is not region}
    return any(block.get_submodule(unit.lstrip(".")) in within for unit in choice.layout.units)
