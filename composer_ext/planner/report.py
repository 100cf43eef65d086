"""A plan as text, tables, JSON and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.table import Table

from composer_ext.console import table
from composer_ext.core.sizes import format_size
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.planner.estimate import Estimate
from composer_ext.planner.planner import Plan
from composer_ext.planner.timeline import KINDS, short_name
from composer_ext.planner.workload import Workload


def describe(job: Workload) -> str:
    ranks = f"{job.world_size} × {job.hardware.title}"
    if job.sharding:
        ranks += f", each replica sharded over {job.shards}"
    elif job.world_size > 1:
        ranks += ", not sharded (DDP)"
    if job.context_degree > 1:
        ranks += f", each sequence split over {job.context_degree}"
    samples, length = job.batch["input_ids"].shape
    microbatches = "1 microbatch" if job.microbatches == 1 else f"{job.microbatches} microbatches"
    return f"{ranks}; {microbatches} of {samples} × {length} tokens a step"


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, width=116)


def settings_beside_fp8_ckpt(job: Workload, plan: Plan, fsdp: FSDPSettings | None) -> dict[str, Any]:
    """The YAML's other keys that make the plan happen."""
    settings: dict[str, Any] = {"device_train_microbatch_size": job.samples}
    if plan.reduces_early:
        assert fsdp is not None and job.sharding is not None
        settings["fsdp_config"] = {"reduce_every_microbatch": True}
        # By itself that key may also make the reduction 16-bit, which a plan never does.
        _, reduce = fsdp.model_copy(update=settings["fsdp_config"]).dtypes("amp_bf16", job.microbatches)
        if job.hardware.cuda and job.sharding.gather_dtype != torch.float32 and reduce != "fp32":
            settings["fsdp_config"]["mixed_precision"] = "DEFAULT"
    if job.context_degree > 1:
        settings["cp_config"] = {"context_parallel_degree": job.context_degree}
    return settings


def summary(job: Workload, budget: int, columns: Mapping[str, Estimate]) -> Table:
    hardware, estimates = job.hardware, [*columns.values()]
    totals = [hardware.with_reserve(estimate.peak) for estimate in estimates]
    offloaded = [estimate.host_bytes for estimate in estimates]
    rows = [
        *(
            [f"  {kind}", *(format_size(estimate.by_kind[kind]) for estimate in estimates)]
            for kind in KINDS
            if any(estimate.by_kind[kind] for estimate in estimates)
        ),
        ["Predicted peak", *(format_size(estimate.peak) for estimate in estimates)],
        [f"With a reserve of {hardware.reserve * 100:g}%", *map(format_size, totals)],
        [f"Fits in {format_size(budget)}", *("yes" if total <= budget else "no" for total in totals)],
        *([["Offloaded to the host", *map(format_size, offloaded)]] if any(offloaded) else []),
        ["Recompute, of forward FLOPs", *(f"{estimate.recompute_fraction:.1%}" for estimate in estimates)],
        ["Exposed communication (estimate)", *(_time(estimate.exposed_seconds) for estimate in estimates)],
        ["Step time (estimate)", *(_time(estimate.step_seconds) for estimate in estimates)],
    ]
    return table("Memory on a rank at the moment of its peak, and time", ["", *columns], rows)


def modules(plan: Plan) -> Table:
    columns = ["Module", "Recomputed", "FSDP units", "Reshards", "Keeps", "Peak within", "Adds (estimate)"]
    rows = []
    for name, choice, kept, peak, seconds in plan.rows:
        units = [unit.rpartition(".")[2] or "block" for unit in choice.layout.units] if choice else []
        reshards = "" if not (choice and units) else "yes" if choice.layout.reshards else "no"
        figures = format_size(kept), format_size(peak), _time(seconds)
        rows.append([short_name(name), choice.recompute if choice else "", ", ".join(units), reshards, *figures])
    return table("By module", columns, rows)


def as_json(job: Workload, budget: int, estimate: Estimate) -> dict[str, Any]:
    reserve = job.hardware.with_reserve(estimate.peak) - estimate.peak
    return {
        "peak_bytes": estimate.peak,
        "reserve_bytes": reserve,
        "fits": estimate.peak + reserve <= budget,
        "bytes_by_kind": {KINDS[kind]: size for kind, size in estimate.by_kind.items()},
        "offloaded_bytes": estimate.host_bytes,
        "recompute_fraction": estimate.recompute_fraction,
        "estimated_exposed_seconds": estimate.exposed_seconds,
        "estimated_step_seconds": estimate.step_seconds,
    }


def modules_as_json(plan: Plan) -> list[dict[str, Any]]:
    return [{"name": row.name, "kept_bytes": row.kept, "peak_bytes": row.peak} for row in plan.rows]


def plot(
    job: Workload, budget: int, frontier: Sequence[tuple[int, float]], marked: Mapping[str, Estimate], path: Path
) -> None:
    from matplotlib.figure import Figure

    unit, scale = ("GiB", 2**30) if budget >= 2**30 else ("MiB", 2**20)

    def needed(peak: int) -> float:
        return job.hardware.with_reserve(peak) / scale

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    peaks, seconds = zip(*frontier, strict=True)
    axes.plot([*map(needed, peaks)], seconds, ".-", color="0.55", label="the fastest plan for each budget")
    for (label, estimate), marker, size in zip(marked.items(), "*s^", (18, 8, 9), strict=True):
        axes.plot(needed(estimate.peak), estimate.step_seconds, marker, markersize=size, label=label)
    axes.axvline(budget / scale, color="C3", linestyle="--", label=f"budget, {format_size(budget)}")
    axes.set_title(describe(job), fontsize="medium")
    axes.set_xlabel(f"predicted peak with reserve, {unit} a rank")
    axes.set_ylabel("step time, s (estimate)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 1 else f"{seconds * 1e3:.1f} ms"
