"""A config becomes a Composer Trainer."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from composer import Callback, DataSpec, Evaluator, Trainer
from composer.devices import Device
from composer.models import ComposerModel
from composer.utils import ParallelismConfig, dist, get_device, reproducibility

from composer_ext.compat.allocator import configure_allocator
from composer_ext.console import notice
from composer_ext.core.precision import outer_precision
from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim.build import build_optimizer
from composer_ext.parallel.gradient_norm import GradientNorm
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.train.components import build_algorithms, build_named, build_profiler, build_scheduler
from composer_ext.train.config.data import BUILTIN, BYTES, LoaderConfig
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.context import prepare_model, run_context
from composer_ext.train.data.build import build_loader, warn_if_not_held_out
from composer_ext.train.data.tokenizer import build_tokenizer
from composer_ext.train.export.in_run import export_callbacks
from composer_ext.train.models.build import build_model, require_host_memory
from composer_ext.train.progress import Progress
from composer_ext.train.saving.resume import explaining_load_errors, restore_random_state
from composer_ext.train.saving.start import Start, find_start
from composer_ext.train.sharding_and_saving import sharding_callbacks, starts_on_meta
from composer_ext.train.split_batches import counted_once, start_splitting

# Keys that the Trainer takes as they are, under the same names.
_SAME_KEYS = {"run_name", "seed", "max_duration", "dist_timeout", "python_log_level", "console_log_interval"}
_SAME_KEYS |= {"accumulate_train_batch_on_tokens", "train_subset_num_batches", "spin_dataloaders", "precision_config"}


def build_trainer(config: RunConfig, *, callbacks: Sequence[Callback] = ()) -> Trainer:
    """What is cheap comes first, so that its mistakes show before a download or an allocation."""
    for message in config.ignored():
        warn(message, id="key-unused")
    device = _join_ranks(config)
    with ExitStack() as on_failure, ExitStack() as until_loaded:
        with _explaining_setup_errors(config):
            start = find_start(config, on_failure, until_loaded)
        trainer = _build(config, device, start, callbacks)
        on_failure.pop_all()
    return trainer


def _build(config: RunConfig, device: Device, start: Start, callbacks: Sequence[Callback]) -> Trainer:
    job = dist.get_world_size(), dist.get_local_world_size(), dist.get_global_rank()
    ranks = RankLayout.of(config.fsdp_config, *job, config.context_parallel_degree)
    context = run_context(config, ranks)
    # hf_checkpointer needs the model, so `export_callbacks` builds it.
    plain_callbacks = {name: it for name, it in config.callbacks.items() if name != "hf_checkpointer"}
    settings: dict[str, Any] = {
        **config.model_dump(include=_SAME_KEYS),
        **start.keywords,
        "precision": _precision(config, device),
        "device_train_microbatch_size": _microbatch_size(config, context, device),
        "compile_config": config.compile_config if config.block_options is None else None,
        "schedulers": build_scheduler(config),
        "algorithms": build_algorithms(config, context),
        "callbacks": [*build_named("callbacks", plain_callbacks), *callbacks],
        "loggers": [*build_named("loggers", config.loggers), *([Progress()] if config.progress_bar else [])],
        "profiler": build_profiler(config),
        "progress_bar": False,
        "log_to_console": config.logs_to_console,
    }

    reproducibility.seed_all(config.seed)
    tokenizer = build_tokenizer(config.tokenizer)
    model = _model(config, ranks, tokenizer)
    exporting = export_callbacks(config, model, tokenizer)
    settings |= _data(config, context, tokenizer, model) | start_splitting(ranks, device)
    # The model is sharded before any other callback's BEFORE_LOAD, and saved after any other's change to the state.
    sharding = sharding_callbacks(config, context, model, settings["algorithms"])
    # An empty one keeps the Trainer from moving the whole model to the device.
    settings["parallelism_config"] = ParallelismConfig() if sharding else None
    with _explaining_setup_errors(config), explaining_load_errors():
        optimizer = build_optimizer(config.optimizer, model)
        settings["callbacks"] = [
            *sharding,
            GradientNorm(ranks),
            *settings["callbacks"],
            *start.callbacks(optimizer),
            *exporting,
        ]
        trainer = Trainer(model=model, optimizers=optimizer, device=device, **settings)
    restore_random_state(trainer)
    if config.log_config:
        trainer.logger.log_hyperparameters(_logged_settings(config, model))
    return trainer


@contextmanager
def _explaining_setup_errors(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if config.python_log_level == "debug":
            raise
        fix = "Correct the setting. python_log_level=debug shows where the error arose."
        raise ComposerExtError("Composer can't set up this run.", str(error), fix, id="trainer-setup") from error


def _join_ranks(config: RunConfig) -> Device:
    """Settings that CUDA reads once, unless the user's environment has them, and then the process group."""
    allocator = ["expandable_segments:True"] if config.expandable_segments else []
    allocator += [f"max_split_size_mb:{config.max_split_size_mb}"] if config.max_split_size_mb else []
    if allocator:
        configure_allocator(allocator)
    if config.cuda_load_lazy:
        os.environ["CUDA_MODULE_LOADING"] = "LAZY"
    if "GROUP_RANK" in os.environ:  # torchrun's name for it.
        os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])

    if "RANK" not in os.environ and (gpus := torch.cuda.device_count()) > 1:
        warn(
            f"This process uses 1 of {gpus} GPUs. To use them all, run: composer -c composer-ext train YAML",
            id="gpus-idle",
        )
    device = get_device("gpu" if torch.cuda.is_available() else "cpu")
    if dist.get_world_size() > 1:
        dist.initialize_dist(device, config.dist_timeout)
    return device


def _precision(config: RunConfig, device: Device) -> str:
    on_cpu = device.name != "gpu"
    if on_cpu and config.precision != "fp32" and config.block_options is None:  # Otherwise fp8_ckpt's table says so.
        notice(f"There is no GPU, so the run is in fp32, not {config.precision}.")
    return outer_precision(config.precision, on_cpu=on_cpu)


def _microbatch_size(config: RunConfig, context: RunContext, device: Device) -> int | str:
    size = context.microbatch_size
    if config.device_train_microbatch_size != "auto":
        return size
    if device.name == "gpu" and (context.ranks.fsdp or context.ranks.context_parallel_size > 1):
        raise ComposerExtError(
            "`device_train_microbatch_size: auto`, the default, does not work with fsdp_config or cp_config.",
            "It finds the size by running out of memory, from which the ranks can't recover together.",
            "Give a number. `composer-ext plan YAML device_train_microbatch_size=8` says whether 8 fits, and how.",
            id="auto-microbatch-with-fsdp",
        )
    if device.name == "gpu":
        return "auto"
    warn(
        f"device_train_microbatch_size: auto needs a GPU. Here a microbatch is the rank's whole batch of {size}.",
        id="auto-microbatch-on-cpu",
    )
    return size


def _model(config: RunConfig, ranks: RankLayout, tokenizer: Any) -> ComposerModel:
    eos_token_id = config.train_loader.dataset.eos_token_id
    meta = starts_on_meta(config, ranks)
    model = build_model(config.model, meta=meta, tokenizer=tokenizer, eos_token_id=eos_token_id, seed=config.seed)
    if meta:
        require_host_memory(model, whole=False)
    prepare_model(model, config, ranks.context_parallel_rank)
    return model


def _data(config: RunConfig, context: RunContext, tokenizer: Any, model: Any) -> dict[str, Any]:
    def load(loader: LoaderConfig, size: int, train: bool) -> DataSpec:
        return build_loader(
            loader,
            tokenizer,
            ranks=context.ranks,
            device_batch_size=size,
            max_seq_len=config.max_seq_len,
            vocab_size=model.vocab_size,
            seed=config.seed,
            train=train,
            subset_batches=config.train_subset_num_batches if train else -1,
            model_needs_sequence_id=isinstance(config.model, MPTConfig)
            and config.model.attn_config.attn_uses_sequence_id,
        )

    real_data = any(source.local != BUILTIN for source in config.train_loader.dataset.sources)
    if real_data and config.tokenizer.name == BYTES and model.vocab_size > 4 * tokenizer.vocab_size:
        warn(
            f"The bytes tokenizer has {tokenizer.vocab_size} tokens and the model {model.vocab_size:,}. Unless the "
            "data is tokenized already, set tokenizer.name: the shipped MPTs are meant for EleutherAI/gpt-neox-20b.",
            id="vocabulary-unused",
        )
    trained = load(config.train_loader, context.device_batch_size, True)
    counted = partial(counted_once, ranks=context.ranks, by_tokens=config.accumulate_train_batch_on_tokens)
    data: dict[str, Any] = {"train_dataloader": counted(trained, train=True)}
    if config.eval_loaders:
        eval_size = config.device_eval_batch_size or context.microbatch_size
        data |= config.model_dump(include={"eval_interval", "eval_subset_num_batches"})
        data["eval_dataloader"] = []
        for label, loader in config.named_eval_loaders.items():
            spec = load(loader, eval_size, False)
            warn_if_not_held_out(trained, spec)
            spec = counted(spec, train=False)
            data["eval_dataloader"].append(
                Evaluator(label=label, dataloader=spec, device_eval_microbatch_size=eval_size)
            )
    return data


def _logged_settings(config: RunConfig, model: ComposerModel) -> dict[str, Any]:
    # Not the loggers' keywords, which may hold a token.
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"loggers"})
    if config.flatten_metadata:
        settings.update(settings.pop("metadata", None) or {})
    return {**settings, "n_params": sum(parameter.numel() for parameter in model.parameters())}
