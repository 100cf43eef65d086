"""Turn `checkpoint.targets` and `checkpoint.keep` into the modules to checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from composer_ext.core.blocks import parts
from composer_ext.core.options import CheckpointOptions, Keep
from composer_ext.core.selectors import select
from composer_ext.errors import ComposerExtError, did_you_mean, warn


@dataclass(frozen=True)
class Region:
    """A block, or a part of one, that is recomputed during backward."""

    module: nn.Module
    block_index: int
    part: str
    keep: Keep
    offload: bool = False


def choose_regions(blocks: Mapping[str, nn.Module], options: CheckpointOptions) -> list[Region]:
    targets = options.targets if isinstance(options.targets, dict) else {"block": options.targets}
    keeps, offloaded = keep_by_block(options, len(blocks)), select(options.offload, len(blocks))
    regions: list[Region] = []
    for part, selector in targets.items():
        for index in sorted(select(selector, len(blocks))):
            name, block = list(blocks.items())[index]
            available = {"block": block, **parts(block)}
            if part not in available:
                raise ComposerExtError(
                    f"`{part}` under checkpoint.targets is not a part of {name}.",
                    f"Its parts are {', '.join(available)}.",
                    did_you_mean(part, available),
                    id="part-unknown",
                )
            region = Region(available[part], index, part, keeps.get(index, "nothing"), index in offloaded)
            for other in regions:
                if other.block_index == index and (other.module is region.module or "block" in (part, other.part)):
                    raise ComposerExtError(
                        f"Block {index} would be checkpointed twice.",
                        f"Both `{other.part}` and `{part}` under checkpoint.targets select it.",
                        "Give them selectors that do not overlap, such as {block: first-8, ffn: range-8-24}.",
                        id="targets-overlap",
                    )
            regions.append(region)
    return regions


def report_idle_options(regions: Sequence[Region], block_count: int, options: CheckpointOptions) -> None:
    """Options that these regions leave with nothing to do."""
    if missing := options.kept - {region.keep for region in regions}:
        raise ComposerExtError(
            f"`keep: {missing.pop()}` applies to no checkpointed block.",
            "Its selector and checkpoint.targets have no block in common.",
            "Correct one of the two.",
            id="keep-without-target",
        )
    if {region.part for region in regions if region.keep == "attention"} == {"ffn"}:
        warn("`keep: attention` has no effect: where it applies, only `ffn` is checkpointed.", id="keep-unused")
    if options.offload and not any(region.offload for region in regions):
        warn("`offload` has no effect: it applies to no checkpointed block.", id="offload-unused")
    if options.activation_memory_budget is not None and len({region.block_index for region in regions}) == block_count:
        warn(
            "`activation_memory_budget` has no effect: it is for blocks that checkpoint.targets leaves alone.",
            id="activation-budget-unused",
        )


def keep_by_block(options: CheckpointOptions, count: int) -> dict[int, Keep]:
    keeps: dict[int, Keep] = {}
    for keep, selector in options.keep.items() if isinstance(options.keep, dict) else [(options.keep, "all")]:
        for index in select(selector, count):
            if keeps.setdefault(index, keep) != keep:
                raise ComposerExtError(
                    f"Block {index} is selected twice under checkpoint.keep.",
                    f"Both `{keeps[index]}` and `{keep}` select it.",
                    "Give them selectors that do not overlap. `matmuls` includes attention.",
                    id="keep-overlap",
                )
    return keeps
