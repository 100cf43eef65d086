"""Judge a whole YAML."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from composer_ext.core.options import FP8Options
from composer_ext.core.selectors import select
from composer_ext.environment.facts import COMPOSER, TE, Facts
from composer_ext.environment.findings import Finding, from_error, presented
from composer_ext.environment.isolation import Raised, excerpt
from composer_ext.environment.layers import chosen
from composer_ext.environment.run_spec import Layer, RunSpec, without_fp8
from composer_ext.environment.verdict import Verdict, examine
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.config.size_limits import MAX_LAYERS
from composer_ext.train.preflight.hub import hf_settings
from composer_ext.train.preflight.optimizer import optimizer_findings
from composer_ext.train.preflight.paths import path_faults
from composer_ext.train.preflight.startup import Startup


def examine_config(config: RunConfig, facts: Facts, waive: Collection[str], startup: Startup | None = None) -> Verdict:
    """Without `startup`, neither Composer's import nor the model's shapes are judged."""
    job, findings = describe(config), []
    try:
        _check_selectors(config, job)
        RankLayout.of(config.fsdp_config, facts.world_size, facts.local_ranks, 0, config.context_parallel_degree)
        if startup:
            job = replace(job, layers=_layers(startup, job))
    except ComposerExtError as error:
        findings.append(from_error("config", error))
    else:
        if startup and job.layers is None and job.abilities.is_fp8:
            findings.append(_shapes_unknown(startup))
        if startup and startup.memory:
            findings.append(startup.memory)
    findings += [Finding("config", "warning", message) for message in _ignored(config)]
    findings += optimizer_findings(config.optimizer, facts)
    # Composer imports TE whether or not the run uses it.
    verdict = examine(replace(with_startup(facts, startup), path_faults=path_faults(config)), job, waive, also=[TE])
    return replace(verdict, findings=presented([*findings, *verdict.findings], waive))


def with_startup(facts: Facts, startup: Startup | None) -> Facts:
    return replace(facts, imports={**facts.imports, COMPOSER: startup.imports}) if startup else facts


def is_buildable(config: RunConfig) -> bool:
    """Whether the model is small enough to build in a moment."""
    return (_depth(config) or 0) <= MAX_LAYERS


def describe(config: RunConfig) -> RunSpec:
    model, microbatch = config.model, config.device_train_microbatch_size
    head_size: int | None
    if isinstance(model, MPTConfig):
        flash, head_size = model.attn_config.attn_impl == "flash", model.head_width
        picks_attention = model.attn_config.attn_impl in ("auto", "cudnn")
    else:
        flash = model.use_flash_attention_2 or model.attn_implementation == "flash_attention_2"
        picks_attention = model.attn_implementation in (None, "cudnn")
        head_size = hf_settings(model).get("head_dim")
    return RunSpec(
        config.block_options or without_fp8(config.compile_config),
        flash=flash,
        picks_attention=picks_attention,
        head_size=head_size,
        global_batch=config.global_train_batch_size,
        microbatch=None if microbatch == "auto" else int(microbatch),
        context_degree=config.context_parallel_degree,
        libraries=() if isinstance(model, MPTConfig) else ("transformers",),
    )


def _layers(startup: Startup, job: RunSpec) -> tuple[Layer, ...] | None:
    model = startup.model
    if isinstance(model, Raised):
        fix = "Check the `model` section, and that the installed libraries have this model."
        raise model.ours or ComposerExtError("The model can't be built.", excerpt(model.text), fix, id="model-build")
    if model is None or not chosen(model.linears, FP8Options()):
        return None
    return chosen(model.linears, job.options.fp8, model.modules)


def _shapes_unknown(startup: Startup) -> Finding:
    if startup.imports.failure:
        return Finding("not-checked", "info", "The model's shapes were not checked, as it can't be built here.")
    why = "its blocks have no nn.Linear" if startup.model else "its config.json is not here, or it has code of its own"
    message = f"The model's shapes were not checked: {why}."
    return Finding("not-checked", "info", message, "`--probe` builds its real blocks.")


def _depth(config: RunConfig) -> int | None:
    model = config.model
    count = model.n_layers if isinstance(model, MPTConfig) else hf_settings(model).get("num_hidden_layers")
    return count if isinstance(count, int) else None


def _check_selectors(config: RunConfig, job: RunSpec) -> None:
    count, checkpoint = _depth(config), job.options.checkpoint
    selectors = [*checkpoint.targets.values()] if isinstance(checkpoint.targets, Mapping) else [checkpoint.targets]
    selectors += checkpoint.keep.values() if isinstance(checkpoint.keep, Mapping) else []
    if count is None:
        return
    if count > MAX_LAYERS:
        cause = f"The checker takes models of up to {MAX_LAYERS:,}."
        raise ComposerExtError(
            f"The model has {count:,} blocks.", cause, "Correct the number of layers.", id="too-many-blocks"
        )
    for selector in [*selectors, job.options.fsdp_reshard or "none"]:
        select(selector, count)


def _ignored(config: RunConfig) -> Iterator[str]:
    yield from config.ignored()
    yield from config.fsdp_config.ignored() if config.fsdp_config else ()
