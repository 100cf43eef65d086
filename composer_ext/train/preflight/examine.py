"""Judge a whole YAML."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from composer_ext.core.selectors import select
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.findings import Finding, from_error, presented
from composer_ext.environment.run_spec import Layer, RunSpec, without_fp8
from composer_ext.environment.verdict import Verdict, examine
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.model_shapes import hf_layers, hf_settings, mpt_layers
from composer_ext.train.preflight.paths import path_faults

_MOST_BLOCKS = 10_000


def examine_config(config: RunConfig, facts: Facts, waive: Collection[str]) -> Verdict:
    job, findings = describe(config), []
    try:
        _check_selectors(config, job)
        job = replace(job, layers=_layers(config, job))
        RankLayout.of(config.fsdp_config, facts.world_size, facts.local_ranks)
    except ComposerExtError as error:
        findings.append(from_error("config", error))
    else:
        if job.layers is None and job.abilities.is_fp8:
            message = "The model's shapes were not checked: its config.json is not here, or not a Llama-like one."
            findings.append(Finding("not-checked", "info", message, "`--probe` builds its real blocks."))
    findings += [Finding("config", "warning", message) for message in _ignored(config)]
    # Composer imports TE whether or not the run uses it.
    verdict = examine(replace(facts, path_faults=path_faults(config)), job, waive, also=[TE])
    return replace(verdict, findings=presented([*findings, *verdict.findings], waive))


def describe(config: RunConfig) -> RunSpec:
    model, microbatch = config.model, config.device_train_microbatch_size
    head_size: int | None
    if isinstance(model, MPTConfig):
        flash, head_size = model.attn_config.attn_impl == "flash", model.head_width
    else:
        flash = model.use_flash_attention_2 or model.attn_implementation == "flash_attention_2"
        head_size = hf_settings(model).get("head_dim")
    return RunSpec(
        config.block_options or without_fp8(config.compile_config),
        flash=flash,
        head_size=head_size,
        global_batch=config.global_train_batch_size,
        microbatch=None if microbatch == "auto" else int(microbatch),
    )


def _layers(config: RunConfig, job: RunSpec) -> tuple[Layer, ...] | None:
    if isinstance(config.model, MPTConfig):
        return mpt_layers(config.model, job.options.fp8)
    return hf_layers(hf_settings(config.model), job.options.fp8)


def _check_selectors(config: RunConfig, job: RunSpec) -> None:
    model, checkpoint = config.model, job.options.checkpoint
    count = model.n_layers if isinstance(model, MPTConfig) else hf_settings(model).get("num_hidden_layers")
    selectors = [*checkpoint.targets.values()] if isinstance(checkpoint.targets, Mapping) else [checkpoint.targets]
    selectors += checkpoint.keep.values() if isinstance(checkpoint.keep, Mapping) else []
    if not isinstance(count, int):
        return
    if count > _MOST_BLOCKS:
        cause = f"The checker takes models of up to {_MOST_BLOCKS:,}."
        raise ComposerExtError(
            f"The model has {count:,} blocks.", cause, "Correct the number of layers.", id="too-many-blocks"
        )
    for selector in [*selectors, job.options.fsdp_reshard or "none"]:
        select(selector, count)


def _ignored(config: RunConfig) -> Iterator[str]:
    yield from config.ignored()
    yield from config.fsdp_config.ignored() if config.fsdp_config else ()
