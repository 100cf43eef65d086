"""A comparison as a table, and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from composer_ext.cli.comparison.results import Comparison, Row
from composer_ext.core.sizes import format_size

COLUMNS = ("Variant", "Microbatch", "Tokens/s", "Spread", "TFLOP/s", "MFU", "Peak memory", "Last loss", "Loss gap")


def title(comparison: Comparison) -> str:
    size = f", {comparison.parameters / 1e6:,.1f}M parameters," if comparison.parameters else ""
    return f"{comparison.yaml}{size} on {comparison.world_size} × {comparison.device}"


def cells(row: Row) -> list[str]:
    if row.status != "ok":
        return [row.name, "-", row.status, *["-"] * (len(COLUMNS) - 3)]
    figures = [
        (row.microbatch, "d"),
        (row.tokens_per_second, ",.0f"),
        (row.spread, ".1%"),
        (row.tflops, ".0f" if (row.tflops or 0) >= 100 else ".3g"),
        (row.mfu, ".1%"),
        (row.peak_bytes and format_size(row.peak_bytes), "s"),
        (row.losses[-1], ".4f"),
        (row.loss_gap, "+.4f"),
    ]
    return [row.name, *("-" if value is None else format(value, style) for value, style in figures)]


def remarks(comparison: Comparison) -> list[str]:
    failures = [f"{row.name}: {row.message}" for row in comparison.variants if row.message]
    return [*failures, *comparison.notes, comparison.advice]


def draw(comparisons: Sequence[Comparison]) -> Any:
    """For each YAML a row of losses, loss gaps and throughput; above them, for several, speed against model size."""
    from matplotlib.figure import Figure

    several = len(comparisons) > 1
    figure = Figure(figsize=(15, 4.2 * (len(comparisons) + several)), layout="constrained")
    panels = list(figure.subfigures(len(comparisons) + several, squeeze=False)[:, 0])
    kinds = dict.fromkeys(_kind(row) for comparison in comparisons for row in comparison.variants)
    colors = {kind: f"C{index}" for index, kind in enumerate(kinds)}
    if several:
        _against_size(panels.pop(0), comparisons, colors)
    for panel, comparison in zip(panels, comparisons, strict=True):
        panel.suptitle(title(comparison), fontweight="bold", parse_math=False)
        losses, gaps, speeds = panel.subplots(1, 3)
        _losses(losses, gaps, [row for row in comparison.variants if row.losses], colors)
        _speeds(speeds, [row for row in comparison.variants if not row.abilities.is_emulation], colors)
    lines = {line.get_label(): line for panel in panels for line in panel.axes[0].lines}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 7), frameon=False)
    return figure


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    draw(comparisons).savefig(path, dpi=110)


def _kind(row: Row) -> str:
    return row.name.removesuffix("+ckpt")


def _style(row: Row, colors: dict[str, str]) -> dict[str, Any]:
    return {"color": colors[_kind(row)], "linestyle": "--" if row.checkpointing else "-", "label": row.name}


def _losses(losses: Any, gaps: Any, rows: list[Row], colors: dict[str, str]) -> None:
    baseline = next((row for row in rows if not row.abilities.is_fp8), None)
    for row in rows:
        steps = range(1, len(row.losses) + 1)
        # Checkpointing changes no loss, so a pair's curves coincide: the solid one lets the dashes show.
        style = _style(row, colors) | {"alpha": 1 if row.checkpointing else 0.5}
        losses.plot(steps, row.losses, **style)
        if baseline:
            gaps.plot(steps, [own - base for own, base in zip(row.losses, baseline.losses, strict=True)], **style)
    losses.set(title="Training loss", xlabel="Step")
    gaps.set(title=f"Loss minus {baseline.name}'s" if baseline else "No baseline ran", xlabel="Step")
    for axes in (losses, gaps):
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)


def _speeds(axes: Any, rows: list[Row], colors: dict[str, str]) -> None:
    bars = axes.barh(
        [row.name for row in rows],
        [row.tokens_per_second or 0 for row in rows],
        color=[colors[_kind(row)] for row in rows],
    )
    axes.bar_label(
        bars, [f"{row.tokens_per_second:,.0f}" if row.tokens_per_second else row.status for row in rows], padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set(title="Tokens a second", xlim=(0, None), xticks=[])


def _against_size(panel: Any, comparisons: Sequence[Comparison], colors: dict[str, str]) -> None:
    panel.suptitle("Against model size", fontweight="bold")
    series: dict[str, list[tuple[float, Row]]] = {}
    for comparison in sorted(comparisons, key=lambda comparison: comparison.parameters or 0):
        for row in comparison.variants:
            if row.tokens_per_second and comparison.parameters:
                series.setdefault(row.name, []).append((comparison.parameters / 1e6, row))
    figures = {
        "Tokens a second": lambda row: row.tokens_per_second,
        "TFLOP/s for each device": lambda row: row.tflops,
        "Peak memory, GiB": lambda row: row.peak_bytes and row.peak_bytes / 2**30,
    }
    sizes = sorted({size for points in series.values() for size, _ in points})
    for axes, (name, figure) in zip(panel.subplots(1, 3), figures.items(), strict=True):
        for points in series.values():
            values = [figure(row) for _, row in points]
            axes.plot([size for size, _ in points], values, marker="o", **_style(points[0][1], colors))
        axes.set(title=name, xlabel="Parameters, millions", xscale="log", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_xticks(sizes, [f"{size:,.0f}" if size >= 10 else f"{size:.2g}" for size in sizes])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
