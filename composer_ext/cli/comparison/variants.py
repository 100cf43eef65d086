"""What `compare` runs: the user's config cut down to a trial, and the overrides that make each variant of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.options import Options
from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import errors, presented
from composer_ext.environment.gate import waivers
from composer_ext.environment.rules import judge_backend
from composer_ext.environment.run_spec import FP8_KEY, RunSpec
from composer_ext.train.config.load import parse_config, parse_override
from composer_ext.train.config.overrides import with_value
from composer_ext.train.config.run import RunConfig

# Whatever would save, log, evaluate or resume.
_DROPPED_PREFIXES = ("save_", "eval_", "autoresume", "only_", "loggers", "callbacks", "profiler")
_MAX_MICROBATCHES = 4
_MAX_AUTO_SAMPLES = 32


@dataclass(frozen=True)
class Variant:
    name: str
    backend: str
    recipe: str | None
    checkpointing: bool
    overrides: tuple[str, ...]
    """What turns the user's YAML into this variant."""
    attention: str | None = None
    """The attention kernel that it tries. Other variants have the YAML's own."""

    def applied_to(self, settings: Mapping[str, Any]) -> RunConfig:
        for override in self.overrides:
            settings = with_value(settings, *parse_override(override))
        return parse_config(settings)


def trial_settings(settings: Mapping[str, Any], world_size: int, keep_batch: bool) -> tuple[dict[str, Any], list[str]]:
    """Settings that leave no trace, and a note of each change that bears on the figures."""
    config, notes = parse_config(settings), []
    trial = {key: value for key, value in settings.items() if not key.startswith(_DROPPED_PREFIXES)}
    trial |= {"progress_bar": False, "log_to_console": False, "log_config": False, "precision": "amp_bf16"}
    trial = with_value(trial, FP8_KEY.split("."), {"fp8": {"start": "0ba", "stop": None}})
    if config.load_path:
        trial["load_weights_only"] = True
    if config.precision in ("fp32", "amp_fp16"):
        notes.append(f"On a GPU every variant runs in amp_bf16, not the YAML's {config.precision}.")
    if config.fp8_ckpt and config.fp8_ckpt.budget:
        notes.append(f"+ckpt recomputes what `budget: {config.fp8_ckpt.budget}` calls for, which may be nothing.")
    microbatch = config.device_train_microbatch_size
    most = world_size * (_MAX_AUTO_SAMPLES if microbatch == "auto" else _MAX_MICROBATCHES * int(microbatch))
    if config.global_train_batch_size > most and not keep_batch:
        trial["global_train_batch_size"] = most
        notes.append(
            f"A step has {most} samples, not {config.global_train_batch_size}, to save time; so the optimizer weighs "
            "more in it. Give global_train_batch_size=N on the command line to choose."
        )
    return trial, notes


def available_recipes(facts: Facts, options: Options) -> tuple[list[tuple[str, str]], list[str]]:
    """Each backend and recipe that runs here, and why the others do not. Emulation stands in when there is none."""
    available: list[tuple[str, str]] = []
    obstacles: dict[str, list[str]] = {}
    for backend, abilities in BACKENDS.items():
        if not abilities.is_fp8 or (abilities.is_emulation and available):
            continue
        for recipe in abilities.recipes:
            job = RunSpec(Options.model_validate({"fp8": {"backend": backend, "recipe": recipe}}))
            if found := errors(presented(judge_backend(facts, job), waivers(options))):
                obstacles.setdefault(found[0].message, []).append(f"{backend}-{recipe}")
            else:
                available.append((backend, recipe))
    return available, [f"Not run: {', '.join(names)}. {message}" for message, names in obstacles.items()]


def variants(options: Options, recipes: Sequence[tuple[str, str]], on_gpu: bool) -> Iterator[Variant]:
    """The baseline comes first."""
    baseline = "bf16" if on_gpu else "fp32"
    kinds: list[tuple[str, str, str | None, dict[str, str]]] = [(baseline, "none", None, {})]
    if options.compile == "auto" and any(BACKENDS[backend].needs_compiler for backend, _ in recipes):
        # torchao is compiled, and what the compiler gains must not pass for FP8's.
        kinds.append((f"{baseline}-compiled", "none", None, {"compile": "true"}))
    kinds += [(f"{backend}-{recipe}", backend, recipe, {"fp8.recipe": recipe}) for backend, recipe in recipes]
    for checkpointing in (True, False):
        for name, backend, recipe, own in kinds:
            changes = {"fp8.backend": backend, **own, **_others(options, backend, recipe, checkpointing)}
            overrides = tuple(f"{FP8_KEY}.{key}={value}" for key, value in changes.items())
            yield Variant(f"{name}+ckpt" if checkpointing else name, backend, recipe, checkpointing, overrides)


def with_each_attention(
    others: Sequence[Variant], options: Options, kernels: Mapping[str, Sequence[str]]
) -> tuple[list[Variant], list[str]]:
    """The variant that is nearest to the YAML, once for each kernel, and a note. `kernels` holds their overrides."""
    if len(kernels) < 2:
        return [], []
    checkpointing = options.checkpoint.targets != "none"
    alike = [variant for variant in others if variant.checkpointing == checkpointing]
    own = (options.fp8.backend, options.fp8.recipe)
    # An emulated one would not be timed.
    timed = [variant for variant in alike if not BACKENDS[variant.backend].is_emulation]
    base = next((variant for variant in timed if (variant.backend, variant.recipe) == own), timed[0])
    found = [
        replace(
            base,
            name=f"attention-{title.lower().replace(' ', '-')}",
            overrides=(*base.overrides, *overrides),
            attention=title,
        )
        for title, overrides in kernels.items()
    ]
    return found, [f"Each attention-* variant is {base.name} on that kernel."]


def _others(options: Options, backend: str, recipe: str | None, checkpointing: bool) -> dict[str, str]:
    """Turn checkpointing on or off, and turn off those of the user's settings that this variant can't have."""
    fp8, checkpoint, abilities = options.fp8, options.checkpoint, BACKENDS[backend]
    needed = {
        ("fp8.fallback", "null"): fp8.fallback,
        ("fp8.fuse", "auto"): fp8.fuse is True and not abilities.fuses,
        ("fp8.cache_weights", "false"): fp8.cache_weights and not abilities.caches_weights,
        ("fp8.all_gather", "false"): fp8.all_gather and not (abilities.gathers_in_fp8 and recipe == "tensorwise"),
        ("checkpoint.targets", "all"): checkpointing and checkpoint.targets == "none",
        ("checkpoint.targets", "none"): not checkpointing,
        ("checkpoint.keep", "nothing"): not checkpointing and checkpoint.kept,
        ("checkpoint.offload", "false"): not checkpointing and checkpoint.offload,
        ("checkpoint.activation_memory_budget", "null"): checkpoint.activation_memory_budget is not None,
        ("budget", "null"): not checkpointing and options.budget,
    }
    return dict(change for change, wanted in needed.items() if wanted)
