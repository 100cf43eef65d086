"""Settings of a run that are each valid, but can't go together or have no effect. Nothing here imports torch."""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from composer_ext.core.validation import Problem, SettingsError
from composer_ext.errors import did_you_mean
from composer_ext.train.config import checkpoint_names as names
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.config.size_limits import size_conflicts
from composer_ext.train.export.options import export_problems

if TYPE_CHECKING:
    from composer_ext.train.config.run import RunConfig

_ADD_FP8_CKPT = "Add fp8_ckpt to `algorithms` (on the command line: 'algorithms=[fp8_ckpt]')"
_MONITORS = {"lr_monitor", "memory_monitor", "optimizer_monitor", "runtime_estimator", "speed_monitor", "fp8_monitor"}


def idle_keys(config: "RunConfig") -> Iterator[str]:
    """A warning for each key that was given and can't take effect."""
    needs = {
        "icl_tasks": ["icl_seq_len", "icl_subset_num_batches"],
        "eval_loader": ["eval_first"],
        "load_path": ["load_weights_only", "load_ignore_keys"],
    }
    for needed, keys in needs.items():
        for key in keys:
            if getattr(config, key) and not getattr(config, needed):
                yield f"{key} has no effect without {needed}."
    for key in ("device_train_batch_size", "device_train_grad_accum", "n_gpus"):
        if getattr(config, key) is not None:
            yield f"{key} has no effect: it follows from the world size and global_train_batch_size."
    saving = sorted(key for key in config.model_fields_set - {"save_folder"} if key.startswith("save_"))
    if saving and not config.save_folder:
        yield f"No checkpoint is saved: there is no save_folder for {', '.join(saving)}."
    folder, *cut = re.split(r"(?=[#?])", config.save_folder or "", maxsplit=1)
    if cut:  # Not refused, since runs that were saved there must still resume.
        yield f"Composer reads save_folder as a URL, so it drops `{cut[0]}` and saves to `{folder}`."
    if not config.loggers and not config.logs_to_console and (monitors := sorted(_MONITORS & config.callbacks.keys())):
        yield f"The figures of {', '.join(monitors)} go nowhere. Add a logger, or set log_to_console=true."


def run_conflicts(config: "RunConfig") -> Iterator[Problem]:
    for key in ("autoresume", "only_composer_checkpoint"):
        if getattr(config, key) and not config.save_folder:
            yield key, "This needs a `save_folder`."
    if config.autoresume and not (config.run_name or {"RUN_NAME", "COMPOSER_RUN_NAME"} & os.environ.keys()):
        yield "autoresume", "This needs a `run_name`, by which the run finds its checkpoints."
    if config.autoresume and config.save_weights_only:
        yield "autoresume", "Training can't resume from the checkpoints of `save_weights_only`."
    if config.profiler and config.device_train_microbatch_size == "auto":
        yield "profiler", "Composer can't profile with `device_train_microbatch_size: auto`. Give a number."
    if config.flatten_metadata:
        for key in sorted((config.metadata or {}).keys() & type(config).model_fields.keys()):
            yield f"metadata.{key}", "This would hide the setting of that name. Set `flatten_metadata: false`."
    for key in ("max_duration", "save_interval", "console_log_interval"):
        if re.fullmatch(r"[0.]+[a-z]+", str(getattr(config, key))):
            yield key, "This must be more than 0."
    yield from export_problems(config.callbacks, bool(config.only_hf_checkpoint))
    yield from _fp8_conflicts(config)
    yield from _name_conflicts(config)
    labels = [loader.label for loader in config.eval_loaders]
    if len(labels) > 1 and (None in labels or len(set(labels)) < len(labels)):
        yield "eval_loader", "Each loader in a list needs a `label` of its own."
    watchable = ["train", *config.named_eval_loaders]
    for name, keywords in config.callbacks.items():
        if (label := keywords.get("dataloader_label", "train")) not in watchable:
            yield f"callbacks.{name}.dataloader_label", f"There is no `{label}`. {did_you_mean(label, watchable)}"
    if isinstance(config.model, MPTConfig):
        yield from size_conflicts(config.model)
        length = max(it.dataset.max_seq_len or config.max_seq_len for it in (config.train_loader, *config.eval_loaders))
        if length > config.model.max_seq_len:
            yield "max_seq_len", f"Samples of {length} tokens exceed `model.max_seq_len: {config.model.max_seq_len}`."


def _name_conflicts(config: "RunConfig") -> Iterator[Problem]:
    if not config.save_folder:
        return
    key = "fsdp_config.sharded_ckpt_prefix_dir" if config.saves_shards else "save_filename"
    templates = (config.sharded_name if config.saves_shards else config.full_name, config.latest_name)
    checkpoint, link = (names.on_first_rank(template, config.run_name or "{run_name}") for template in templates)
    if checkpoint == link or names.counters_in(link, checkpoint) is not None or checkpoint.startswith(f"{link}/"):
        yield key, f"The link `{config.latest_name}` would replace the checkpoint. Change `save_latest_filename`."
    own_saver = config.saves_locally or config.saves_to_store
    if config.save_in_background and not own_saver:
        yield "save_in_background", "Here Composer's own saver runs, which can't save in the background."
    # A loader's worker that is forked during such a save would hold the compressor's pipe open for ever.
    if config.save_in_background and not config.saves_shards and re.search(r"\.pt\.\w+$", config.full_name):
        yield "save_in_background", "A `save_filename` that compresses needs `save_in_background: false`."
    if own_saver:
        for name in sorted({*names.placeholders(config.save_folder)} & {*names.COUNTERS, *names.CLOCKS}):
            yield "save_folder", f"`{{{name}}}` changes during a run. It belongs in `save_filename`."
    elif not config.save_overwrite:
        for name in sorted({*names.placeholders(config.full_name)} - {*names.COUNTERS, *names.RANKS, *names.SIZES}):
            yield "save_filename", f"Here Composer's own saver runs, and `{{{name}}}` needs `save_overwrite: true`."


def _fp8_conflicts(config: "RunConfig") -> Iterator[Problem]:
    if "fp8_ckpt" not in config.algorithms:
        if config.precision == "amp_fp8":
            yield "precision", f"Nothing would run in FP8. {_ADD_FP8_CKPT}, or use amp_bf16."
        if config.precision_config:
            yield "precision_config", f"Nothing would run in FP8. {_ADD_FP8_CKPT}, or remove this."
        if "fp8_monitor" in config.callbacks:
            yield "callbacks.fp8_monitor", f"There is no FP8 to watch. {_ADD_FP8_CKPT}, or remove this."
        if getattr(config.model, "fc_type", "torch") == "te":
            yield "model.fc_type", f"It is fp8_ckpt that makes TE layers. {_ADD_FP8_CKPT}, or use torch."
    try:
        _ = config.block_options
    except SettingsError as error:
        note = "(This counts what fp8_ckpt takes from fsdp_config, compile_config, precision_config and the model.)"
        yield from ((key, f"{text} {note}") for key, text in error.problems)
