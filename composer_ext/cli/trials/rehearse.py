"""`--rehearse`: the YAML from end to end, in miniature, on whatever is here."""

import math
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Logger, State, Trainer
from torch.distributed.tensor import DTensor

from composer_ext.cli.trials.isolated import failure
from composer_ext.cli.trials.miniature import FEW_BLOCKS, Sizes, names_a_block
from composer_ext.cli.trials.sample_data import sampled_examples, sampled_text
from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.options import Options
from composer_ext.environment.findings import Finding
from composer_ext.errors import ComposerExtError, ComposerExtWarning
from composer_ext.train.build import build_trainer
from composer_ext.train.config.data import FINETUNING, STREAMING_KEYS, SourceConfig
from composer_ext.train.config.load import parse_config
from composer_ext.train.config.run import RunConfig
from composer_ext.train.data.tokenizer import build_tokenizer

_BATCHES, _BATCH_SIZE, _LENGTH = 2, 2, 64
# What writes elsewhere, calls a service, or needs the full-size model or several ranks.
_DROPPED_KEYS = ("loggers", "profiler", "load_path", "cp_config", "only_hf_checkpoint")
_DROPPED_CALLBACKS = ("environment_check", "hf_checkpointer", "load_checkpoint", "memory_snapshot", "oom_observer")


class _StopAt(Callback):
    """Ends the run early. With max_duration left as it is, the YAML's own schedule is on trial."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self.losses: list[float] = []

    def batch_end(self, state: State, logger: Logger) -> None:
        self.losses.append(float(state.total_loss_dict["loss/train/total"]))
        if state.timestamp.batch >= self._batch:
            state.stop_training()


def rehearse(config: RunConfig, options: Options) -> list[Finding]:
    """`options` are fp8_ckpt's, on a backend that runs here."""
    changes: list[str] = []
    examples: list[str] = []
    # A shard may still be on its way into the folder at the end.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always", ComposerExtWarning)
        scratch, stage = Path(folder), "set up"
        try:
            small = parse_config(_miniature(config, options, scratch, changes, examples))
            first, second = _StopAt(_BATCHES), _StopAt(2 * _BATCHES)
            trainer = build_trainer(small, callbacks=[first])
            stage = "train, evaluate and save"
            weights = _fit(trainer)
            stage = "resume"
            saved = int(trainer.state.timestamp.batch)
            trainer = build_trainer(small, callbacks=[second])
            _require_resumed(trainer, saved, weights)
            _fit(trainer)
            outcome = _outcome([*first.losses, *second.losses], saved, bool(small.eval_loaders))
        except Exception as error:
            outcome = failure("rehearsal", f"The rehearsal failed to {stage}.", error)
    findings = [outcome, *(Finding("rehearsal-example", "info", example) for example in examples)]
    if changes:
        findings.append(Finding("rehearsal-changes", "info", f"What the rehearsal changed: {'; '.join(changes)}."))
    notes = dict.fromkeys(str(warning.message) for warning in warned if warning.category is ComposerExtWarning)
    if getattr(config.model, "pretrained", False):  # Only the miniature starts from random weights.
        notes = dict.fromkeys(note for note in notes if not note.endswith("[auxiliary-loss-off]"))
    findings += [Finding("rehearsal-note", "info", f"The miniature warned: {note}") for note in notes]
    # Without the mirror's prefix, a path is the user's own.
    return [replace(found, message=found.message.replace(str(scratch / "data"), "")) for found in findings]


def _fit(trainer: Trainer) -> dict[str, torch.Tensor]:
    state = trainer.state
    try:
        if state.max_duration is not None and state.timestamp < state.max_duration:
            trainer.fit()
        return _weights(trainer)
    finally:
        trainer.close()


def _weights(trainer: Trainer) -> dict[str, torch.Tensor]:
    weights: dict[str, Any] = dict(trainer.state.model.named_parameters())
    return {name: weight.full_tensor() if isinstance(weight, DTensor) else weight for name, weight in weights.items()}


def _require_resumed(trainer: Trainer, batch: int, saved: dict[str, torch.Tensor]) -> None:
    changed = [name for name, weight in _weights(trainer).items() if not torch.equal(weight, saved[name])]
    if changed or trainer.state.timestamp.batch != batch:
        trainer.close()
        raise ComposerExtError(
            f"It stopped after batch {batch}, and starts again after batch {int(trainer.state.timestamp.batch)}.",
            f"{len(changed)} of {len(saved)} weights are not the saved ones.",
            "Check save_ignore_keys and load_ignore_keys.",
            id="rehearsal-resume",
        )


def _outcome(losses: list[float], saved: int, evaluated: bool) -> Finding:
    shown = ", ".join(f"{loss:.2f}" for loss in losses)
    if not all(map(math.isfinite, losses)):
        return Finding("rehearsal", "error", f"The rehearsal's losses are {shown}.", "Lower the learning rate.")
    did = f"trained {saved} batches, {'evaluated, ' * evaluated}saved, resumed and trained {len(losses) - saved} more"
    return Finding("rehearsal", "info", f"The rehearsal {did}. Losses: {shown}.")


def _miniature(
    config: RunConfig, options: Options, scratch: Path, changes: list[str], examples: list[str]
) -> dict[str, Any]:
    settings = config.model_dump(exclude_unset=True)
    sizes, length = Sizes(config.model), min(config.max_seq_len, _LENGTH)
    depth = sizes.depth if _picks_blocks(config, options) else min(sizes.depth, FEW_BLOCKS)
    heads = sizes.narrowest(alignment(options.fp8.recipe))
    changes += [
        f"blocks {sizes.depth} → {depth}",
        f"width {sizes.width} → {sizes.width // sizes.heads * heads}",
        f"batch {config.global_train_batch_size} × {config.max_seq_len} tokens → {_BATCH_SIZE} × {length}",
        "one rank, random weights, data unshuffled, checkpoints in a scratch folder",
    ]
    loaders = list(_loaders(config, length, scratch, changes, examples))
    callbacks = {name: keywords for name, keywords in config.callbacks.items() if name not in _DROPPED_CALLBACKS}
    dropped = [*(key for key in _DROPPED_KEYS if settings.pop(key, None)), *sorted(config.callbacks.keys() - callbacks)]
    if dropped:
        changes.append(f"no {', '.join(dropped)}")
    if config.fp8_ckpt:
        settings["algorithms"]["fp8_ckpt"] = _fp8_ckpt(config.fp8_ckpt, options, changes)
    if options.fp8.recipe != "delayed":
        settings.pop("precision_config", None)
    if not torch.cuda.is_available() and settings.pop("compile_config", None) is not None:
        changes.append("no compile_config")
    return settings | {
        "model": sizes.resized(depth=depth, heads=heads),
        "max_seq_len": length,
        "train_loader": loaders[0],
        "eval_loader": loaders[1:] or None,
        "callbacks": callbacks,
        "run_name": "rehearsal",
        "global_train_batch_size": _BATCH_SIZE,
        "device_train_microbatch_size": 1,
        "device_eval_batch_size": _BATCH_SIZE,
        "eval_interval": f"{_BATCHES}ba",
        "eval_subset_num_batches": 1,
        "save_folder": str(scratch / "checkpoints"),
        "save_interval": f"{_BATCHES}ba",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
        **dict.fromkeys(("save_filename", "save_latest_filename")),  # Either could be an absolute path.
        **dict.fromkeys(("save_weights_only", "load_weights_only", "only_composer_checkpoint"), False),
        "log_to_console": True,
    }


def _loaders(
    config: RunConfig, length: int, scratch: Path, changes: list[str], examples: list[str]
) -> Iterator[dict[str, Any]]:
    tokenizer = cache(lambda: build_tokenizer(config.tokenizer))
    for loader in (config.train_loader, *config.eval_loaders):
        dataset, streams = loader.dataset, {}
        for index, stream in enumerate(dataset.sources):
            where = (stream, loader, loader is config.train_loader, scratch / "data")
            if loader.name == FINETUNING:
                sampled = sampled_examples(*where, tokenizer(), dataset.max_seq_len or config.max_seq_len, length)
            else:
                sampled = sampled_text(*where)
            streams[str(index)] = sampled.settings
            if sampled.change and sampled.change not in changes:
                changes.append(sampled.change)
            if sampled.example and loader is config.train_loader:
                examples.append(sampled.example)
        # Unshuffled, a few batches need only the first shard.
        dropped = {*SourceConfig.model_fields, "max_seq_len", "cache_limit", "shuffle"}
        if dataset.reader == "streaming":  # Its shared memory would keep the second Trainer from starting.
            dropped |= {"reader", "batching_method", *STREAMING_KEYS}
            changes.append("the built-in reader")
        settings = dataset.model_dump(exclude_unset=True, exclude=dropped) | {"streams": streams}
        if loader.name == FINETUNING:  # Cut down and packed, the examples may not fill a batch.
            settings["epoch_size"] = 2 * _BATCHES * _BATCH_SIZE * len(streams)
        yield loader.model_dump(exclude_unset=True) | {"dataset": settings}


def _fp8_ckpt(asked: Options, here: Options, changes: list[str]) -> dict[str, Any]:
    if (asked.fp8.backend, asked.fp8.recipe) != (here.fp8.backend, here.fp8.recipe):
        changes.append(f"{here.fp8.backend} ({here.fp8.recipe}) in place of {asked.fp8.backend} ({asked.fp8.recipe})")
    settings: dict[str, Any] = {"fp8": {"start": "0ba", "stop": None}, "budget": None, "check": False}
    if asked.fp8.start != "0ba" or asked.fp8.stop:
        changes.append("FP8 on throughout")
    if asked.budget:
        changes.append("no budget")
    if asked.compile_keywords is not None and not torch.cuda.is_available():
        changes.append("no compile")
        settings |= {"compile": False, "checkpoint": {"activation_memory_budget": None}}
    return here.updated(settings).given()


def _picks_blocks(config: RunConfig, options: Options) -> bool:
    """Whether a setting names blocks by position, so that the miniature must keep them all."""
    return any(map(names_a_block, map(str, _positions(config, options))))


def _positions(config: RunConfig, options: Options) -> Iterator[object]:
    optimizer, checkpoint = config.optimizer, options.checkpoint
    yield from (options.fp8.exclude, options.fp8.bf16_blocks, options.fsdp_units, options.fsdp_reshard)
    yield from (checkpoint.targets, checkpoint.keep, optimizer.disable_grad, list(optimizer.partition or ()))
    yield from (group.param_str_match for group in optimizer.param_groups)
