"""bf16 against each FP8 backend and recipe, on the user's own model."""

import os
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase

from composer_ext.cli.comparison.process import Measurement, measure_apart
from composer_ext.cli.comparison.results import Comparison, advise, rows_of
from composer_ext.cli.comparison.variants import (
    Variant,
    available_recipes,
    trial_settings,
    variants,
    with_each_attention,
)
from composer_ext.console import notice
from composer_ext.core.options import Options
from composer_ext.environment.collect import collect
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.gpus import match_gpu
from composer_ext.environment.imports import TE_MODULE, with_imports
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.errors import ComposerExtError, UsageError
from composer_ext.train.config.load import parse_config, parse_override, read_yaml
from composer_ext.train.config.run import RunConfig
from composer_ext.train.context import brings_documents

_MAX_VARIANT_SECONDS = 6 * 3600
_ATTENTION_KERNELS = "composer_ext.train.models.attention_choice:attention_variants"


def compare(
    yaml: str,
    overrides: Sequence[str] = (),
    *,
    steps: int,
    world_size: int | None = None,
    only: Sequence[str] = (),
    first: Sequence[str] = (),
    seconds: float = float("inf"),
) -> Comparison:
    """What does not fit in `seconds` is not run.

    `only` holds globs on the variants' names, and orders them. The globs in `first` only order, and need not match.
    """
    deadline = time.monotonic() + seconds
    settings = read_yaml(yaml, overrides)
    parse_config(settings)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        cause = "It starts its own processes, a fresh set for each variant."
        raise UsageError(
            "compare does not run under a launcher.",
            cause,
            "Run it once, with --world-size.",
            id="compare-under-launcher",
        )
    facts = _facts()
    world_size = world_size or len(facts.devices or ()) or 1
    if facts.devices and world_size > len(facts.devices):
        cause = f"This machine has {len(facts.devices)} GPUs."
        raise UsageError(
            f"--world-size {world_size} is too large.", cause, "Lower it, or leave it out.", id="world-size"
        )
    keep_batch = any(parse_override(override)[0][-1] == "global_train_batch_size" for override in overrides)
    settings, notes = trial_settings(settings, world_size, keep_batch)
    trial = parse_config(settings)
    options = trial.fp8_ckpt or Options()
    recipes, unavailable = available_recipes(facts, options)
    available = list(variants(options, recipes, facts.on_gpu))
    kernels, failure = _attention_kernels(trial, facts)
    attentions, about_attention = with_each_attention(available, options, kernels)
    chosen = _chosen([*available, *attentions], only)
    chosen = _matching(chosen, [*first, "*"])

    results: list[tuple[Variant, Measurement]] = []
    shortest = 0.0
    for number, variant in enumerate(chosen, start=1):
        start = time.monotonic()
        if deadline - start < max(shortest, 1):
            results.append((variant, Measurement("not run", "The time was up.")))
            continue
        notice(f"{yaml}: {variant.name} ({number} of {len(chosen)})")
        try:
            config = variant.applied_to(settings)
        except ComposerExtError as error:
            results.append((variant, Measurement("not run", " ".join(error.cause.split()))))
            continue
        limit = int(min(deadline - start, _MAX_VARIANT_SECONDS))
        found = measure_apart(config, steps, world_size, bool(facts.failure(TE)), limit)
        if found.status == "ok":
            shortest = min(shortest or float("inf"), time.monotonic() - start)
        elif results and results[-1][1] == found and found.status == "failed" and not shortest:
            # Twice the same failure, and no success: the fault is not the variant's.
            fix = "Mend that first. `composer-ext check` on the same YAML may say more."
            raise ComposerExtError(f"{yaml} does not train here.", found.message, fix, id="compare-failed")
        results.append((variant, found))

    device = facts.devices[0].name if facts.devices else "CPU"
    gpu = match_gpu(device)
    rows = rows_of(results, gpu.bf16_tflops if gpu else None)
    notes += [*unavailable, *failure]
    if any(row.attention for row in rows):
        notes += about_attention
    if any(row.abilities.is_emulation for row in rows):
        notes.append("Emulated FP8 shows the loss only. Its speed and memory say nothing of real FP8.")
    if facts.devices:
        notes.append(
            f"MFU is over the bf16 peak, {gpu.bf16_tflops:g} TFLOP/s." if gpu else "This GPU's peak is not known."
        )
    parameters = max(found.parameters for _, found in results) or None
    return Comparison(yaml, device, world_size, parameters, rows, *advise(rows, bool(options.budget)), notes)


def _facts() -> Facts:
    # Composer imports TE whether or not a variant uses it.
    facts = with_imports(collect(), ["torch", TE, "torchao"])
    if failure := facts.failure("torch"):
        raise ComposerExtError("torch can't be imported.", failure, "Run `composer-ext check`.", id="torch-import")
    return facts


def _attention_kernels(config: RunConfig, facts: Facts) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    """Each kernel that takes this model here, with its overrides, and a note if they could not be listed."""
    if not facts.devices:
        return {}, []
    # In a child, because asking torch opens a CUDA context, whose memory every variant would then lack.
    hidden = [TE_MODULE] if facts.failure(TE) else []
    found = call_in_child(
        _ATTENTION_KERNELS, config.model, brings_documents(config), seconds=300, hidden=hidden
    ).padded()[0]
    if isinstance(found, Raised):
        return {}, [f"Not run: attention-*. The kernels could not be listed: {excerpt(found.text)}"]
    return found, []


def _chosen(available: list[Variant], only: Sequence[str]) -> list[Variant]:
    names = [variant.name for variant in available]
    if unmatched := [pattern for pattern in only if not any(fnmatchcase(name, pattern) for name in names)]:
        cause = f"The variants here are {', '.join(names)}."
        raise UsageError(
            f"No variant matches `{unmatched[0]}`.", cause, "Give --only one of them, or a glob.", id="variant-unknown"
        )
    return _matching(available, only or ["*"])


def _matching(available: list[Variant], patterns: Sequence[str]) -> list[Variant]:
    matches = (variant for pattern in patterns for variant in available if fnmatchcase(variant.name, pattern))
    return list(dict.fromkeys(matches))
