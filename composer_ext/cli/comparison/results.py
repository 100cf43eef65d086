"""Measurements become figures and advice. The fields of these classes are `compare --json`'s."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, quantiles

from composer_ext.cli.comparison.measurement import Measurement, Status
from composer_ext.cli.comparison.variants import Variant
from composer_ext.core.fp8.abilities import BACKENDS, Abilities

_MAX_LOSS_GAP = 0.02
_MIN_GAIN = 0.03


@dataclass(frozen=True)
class Row:
    name: str
    backend: str
    recipe: str | None
    checkpointing: bool
    overrides: list[str]
    status: Status
    message: str
    microbatch: int | None
    tokens_per_second: float | None
    spread: float | None
    """The interquartile range of the step times, over their median."""
    tflops: float | None
    mfu: float | None
    peak_bytes: int | None
    loss_gap: float | None
    """Mean loss over the second half of the steps, less the baseline's."""
    losses: list[float]
    attention: str | None = None

    @property
    def abilities(self) -> Abilities:
        return BACKENDS[self.backend]


@dataclass(frozen=True)
class Comparison:
    yaml: str
    device: str
    world_size: int
    parameters: int | None
    variants: list[Row]
    best: str | None
    advice: str
    notes: list[str]


def rows_of(results: Sequence[tuple[Variant, Measurement]], peak_tflops: float | None) -> list[Row]:
    baseline = next(
        (found.losses for variant, found in results if not BACKENDS[variant.backend].is_fp8 and found.losses), None
    )
    rows = []
    for variant, found in results:
        # Emulation's time and memory are those of the emulator, and say nothing of FP8.
        timed = found.status == "ok" and not BACKENDS[variant.backend].is_emulation
        seconds = median(found.step_seconds) if timed else None
        tflops = found.flops_per_step / seconds / 1e12 if seconds else None
        rows.append(
            Row(
                variant.name,
                variant.backend,
                variant.recipe,
                variant.checkpointing,
                list(variant.overrides),
                found.status,
                found.message,
                microbatch=found.microbatch or None,
                tokens_per_second=found.tokens_per_step / seconds if seconds else None,
                spread=_interquartile_range(found.step_seconds) / seconds if seconds else None,
                tflops=tflops,
                mfu=tflops / peak_tflops if tflops and peak_tflops else None,
                peak_bytes=found.peak_bytes if timed else None,
                loss_gap=_late_loss(found.losses) - _late_loss(baseline) if baseline and found.losses else None,
                losses=found.losses,
                attention=variant.attention,
            )
        )
    return rows


def advise(rows: Sequence[Row], has_budget: bool = False) -> tuple[str | None, str]:
    """The variant to use, and sentences that say why. Attention is judged apart, so that its gain is not FP8's."""
    timed = sorted((row for row in rows if row.tokens_per_second), key=_speed, reverse=True)
    kernels, others = [row for row in timed if row.attention], [row for row in timed if not row.attention]
    if kernels and not others:
        return kernels[0].name, _advise_on_attention(kernels)
    best, advice = _advise_on_fp8(_without_needless_twins(others) if has_budget else others)
    return best, f"{advice}\n{_advise_on_attention(kernels)}" if kernels else advice


def _without_needless_twins(timed: list[Row]) -> list[Row]:
    """A budget may recompute nothing, and noise alone is no reason to tell the user to remove it."""
    budgeted = {row.name.removesuffix("+ckpt"): row for row in timed if row.checkpointing}
    return [
        row
        for row in timed
        if row.name not in budgeted or _speed(row) > _speed(budgeted[row.name]) * (1 + _noise(row, budgeted[row.name]))
    ]


def _advise_on_attention(timed: list[Row]) -> str:
    best, *slower = timed
    if not slower:
        return f"Only one attention kernel was timed, {best.attention}."
    ratio, margin = _speed(best) / _speed(slower[0]), _noise(best, slower[0])
    speeds = f"{best.attention} gives {ratio:.2f}× the speed of {slower[0].attention}"
    if ratio <= 1 + margin:
        speeds += f", which is within the {margin:.0%} taken as noise"
    own = [override for override in best.overrides if override.startswith("model.")]
    return f"Of the attention kernels, {speeds}. To select it: {shlex.join(own)}"


def _noise(one: Row, other: Row) -> float:
    return max(_MIN_GAIN, one.spread or 0, other.spread or 0)


def _advise_on_fp8(timed: list[Row]) -> tuple[str | None, str]:
    plain = next((row for row in timed if not row.abilities.is_fp8), None)
    fp8 = [row for row in timed if row.abilities.is_fp8]
    sound = [row for row in fp8 if (row.loss_gap or 0) <= _MAX_LOSS_GAP * _late_loss(row.losses)]
    if not timed:
        return None, "No variant could be timed, so there is nothing to recommend."
    if plain is None:
        best, why = fp8[0], "Only FP8 variants ran, so neither their gain nor their loss gap is known."
    elif not fp8:
        best, why = plain, "No real FP8 ran here, so whether it pays is not known: run this on the GPU you train on."
    elif not sound:
        best, why = plain, f"FP8 loses here: its loss is more than {_MAX_LOSS_GAP:.0%} above the baseline's."
    else:
        ratio = _speed(sound[0]) / _speed(plain)
        margin = _noise(plain, sound[0])
        speeds = f"{sound[0].name} runs at {ratio:.2f}× the speed of {plain.name}, the fastest without FP8"
        if ratio > 1 + margin:
            best, why = sound[0], f"FP8 pays here: {speeds}."
        elif ratio < 1 - margin:
            best, why = plain, f"FP8 loses here: {speeds}."
        else:
            best, why = plain, f"FP8 does not pay here: {speeds}, which is within the {margin:.0%} taken as noise."
    if plain and sound and sound[0] is not fp8[0]:
        why += f" {fp8[0].name} is passed over for its loss gap."
    return best.name, f"{why} Use {best.name}: {shlex.join(best.overrides)}"


def _speed(row: Row) -> float:
    return row.tokens_per_second or 0


def _late_loss(losses: Sequence[float]) -> float:
    return fmean(losses[len(losses) // 2 :])


def _interquartile_range(values: Sequence[float]) -> float:
    low, _, high = quantiles(values, method="inclusive") if len(values) > 1 else (0, 0, 0)
    return high - low
