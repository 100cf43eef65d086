"""The table of what took effect."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fp8.convert import Conversion
from composer_ext.core.fusion.route import Fusions
from composer_ext.core.options import Options
from composer_ext.core.recompute.regions import Region
from composer_ext.core.selectors import to_selector


def summary_rows(
    options: Options,
    backend: Backend,
    blocks: Mapping[str, nn.Module],
    conversion: Conversion,
    fusions: Fusions,
    regions: Sequence[Region],
) -> dict[str, str]:
    fp8, checkpoint = options.fp8, options.checkpoint
    rows = {"Backend": f"{fp8.backend} ({backend.library or 'no FP8'})"}
    if fp8.abilities.is_fp8:
        extras = {"weights cached": backend.caches_weights(conversion.layers), "FP8 all-gather": fp8.all_gather}
        rows["Recipe"] = ", ".join([fp8.recipe, *(text for text, on in extras.items() if on)])
        if fp8.start != "0ba" or fp8.stop:
            rows["FP8 is on"] = f"from {fp8.start} to {fp8.stop or 'the end'}"
        label = "TE layers, taken as they are" if conversion.native else "Layers converted"
        rows[label] = _layers(conversion.names_in_fp8(), blocks)
        by_reason = defaultdict(list)
        for name, reason in conversion.skipped.items():
            by_reason[reason].append(name)
        lines = [f"{_layers(names, blocks)}: {reason}" for reason, names in by_reason.items()]
        rows["Layers skipped"] = "\n".join(lines) or "none"
        rows["Weights in FP8"] = f"{conversion.share_in_fp8:.1%} of those in the blocks' matrices"
    if conversion.mixtures:
        rows["Experts"] = _experts(conversion)
    if fp8.abilities.fuses:
        rows |= _fusions(fusions, len(blocks)) if fp8.fuses else {"Fused": "no"}
    rows["Blocks checkpointed"] = _regions(regions, blocks)
    if regions:
        mode = "reentrant" if checkpoint.reentrant else "non-reentrant"
        rows["Checkpoint function"] = f"{backend.checkpoint_name}, {mode}"
        if checkpoint.offload:
            which = "" if checkpoint.offload is True else f" for blocks {checkpoint.offload}"
            rows["Checkpoint function"] += f", offloaded to the host{which}"
        if not checkpoint.reentrant and any(fusions.last_in(region.module) for region in regions):
            rows["Checkpoint function"] += "; a feed-forward's last matmul is not repeated"
    rows["Compiled"] = (
        "no" if options.compile_keywords is None else f"each block {options.compile_keywords or ''}".strip()
    )
    if checkpoint.activation_memory_budget is not None:
        rows["Compiled"] += (
            f"; those not checkpointed keep {checkpoint.activation_memory_budget:.0%} of their activations"
        )
    return rows


def _experts(conversion: Conversion) -> str:
    kinds: Counter[str] = Counter()
    for mixture in conversion.mixtures.values():
        name = next(iter(mixture.experts))
        if name in conversion.ungrouped:
            how = f"not grouped, because {conversion.ungrouped[name]}"
        elif recipe := conversion.experts[name].matmul.recipe:
            how = f"grouped matmuls in FP8, {recipe}"
        else:
            how = "grouped matmuls without FP8"
        kinds[f"{mixture.top_k or 'some'} of {mixture.count} for each token; {how}"] += 1
    return "\n".join(f"in {count} layers, {kind}" for kind, count in kinds.items())


def _fusions(fusions: Fusions, block_count: int) -> dict[str, str]:
    def lines(counts: Mapping[str, int]) -> str:
        return "\n".join(f"{count} of {block_count} blocks: {text}" for text, count in counts.items())

    rows = {"Fused": lines(Counter(str(group.fusion) for group in fusions.fused())) or "none"}
    if reasons := fusions.reasons():
        rows["Not fused"] = lines(reasons)
    return rows


def _layers(names: Iterable[str], blocks: Mapping[str, nn.Module]) -> str:
    """The count, and the names as they repeat from block to block."""
    short = [
        next((name.removeprefix(f"{block}.") for block in blocks if name.startswith(f"{block}.")), name)
        for name in names
    ]
    kinds = list(dict.fromkeys(short))
    return f"{len(short)} ({', '.join(kinds if len(kinds) <= 8 else [*kinds[:8], '...'])})"


def _regions(regions: Sequence[Region], blocks: Mapping[str, nn.Module]) -> str:
    kind = type(next(iter(blocks.values()))).__name__.removeprefix("FSDP")
    groups = defaultdict(list)
    for region in regions:
        groups[region.part, region.keep].append(region.block_index)
    lines = []
    for (part, keep), indices in groups.items():
        selector = to_selector(indices, len(blocks))
        which = ", ".join(map(str, selector)) if isinstance(selector, list) else selector
        line = f"{len(indices)} of {len(blocks)} {kind} ({which})"
        if part != "block":
            line += f", only {part}"
        if keep != "nothing":
            line += f", keeping {keep}"
        lines.append(line)
    return "\n".join(lines) or f"0 of {len(blocks)} {kind}"
