"""Settings that were edited since the checkpoint. A load brings back the old ones, and the YAML's must win."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from composer import Callback, Logger, State, Timestamp
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim.options import ParameterGroup
from composer_ext.train.config.run import RunConfig

# With another number of heads, the weights have the same shapes and another meaning.
_HEADS = re.compile(r"model\.(.*\.)?(n_heads?|num_heads|num_attention_heads)")


def recorded_settings(config: RunConfig) -> dict[str, Any]:
    """By dotted key. Defaults are left out, so that a key which a later release adds is no edit."""
    sections = {"model", "optimizer", "scheduler", "max_duration"}
    dump = config.model_dump(mode="json", include=sections, exclude={"model": {"init_device"}}, exclude_defaults=True)
    return dict(_flattened(dump, ""))


def _flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def edits_between(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} {saved.get(key, '(default)')} → {now.get(key, '(default)')}"
        for key in sorted({*saved, *now})
        if saved.get(key) != now.get(key)
    }


def require_same_heads(edits: Mapping[str, str]) -> None:
    if changed := [text for key, text in edits.items() if _HEADS.fullmatch(key)]:
        raise ComposerExtError(
            "The checkpoint is not of this model.",
            f"Its weights were trained for other attention heads: {', '.join(changed)}.",
            "Use the `model` settings that it was saved with. For a new run, choose another `save_folder`.",
            id="checkpoint-mismatch",
        )


class EditedSettings(Callback):
    """Make it before the Trainer, while the optimizer has the YAML's settings. `edits` are from the record, if any."""

    def __init__(self, optimizer: Optimizer, edits: Mapping[str, str] | None) -> None:
        self._optimizer, self._edits = optimizer, edits
        self._asked = [
            {key: value for key, value in group.items() if key != "params"} | {"initial_lr": group["lr"]}
            for group in optimizer.param_groups
        ]

    def after_load(self, state: State, logger: Logger) -> None:
        [scheduler] = state.schedulers
        assert isinstance(scheduler, LambdaLR)
        groups = self._optimizer.param_groups
        edits = dict(self._edits_in(groups) if self._edits is None else self._edits)
        peaks = [asked["initial_lr"] for asked in self._asked]
        saved_factor = factor = scheduler.get_last_lr()[0] / scheduler.base_lrs[0] if scheduler.base_lrs[0] else 0.0
        if any(key.startswith(("scheduler.", "max_duration")) for key in edits):
            factor = _last_factor(state, scheduler)
        if abs(factor - saved_factor) < 1e-12:
            factor = saved_factor
            edits.pop("max_duration", None)  # To train for longer is no news, unless it bends the schedule.
        untouched = not edits and peaks == scheduler.base_lrs
        for group, asked in zip(groups, self._asked, strict=True):
            group.update(asked, lr=group["lr"] if untouched else asked["initial_lr"] * factor)
        scheduler.base_lrs = peaks
        if edits and state.timestamp.batch > 0:
            warn(
                f"These settings differ from the checkpoint's, and take effect now: {', '.join(edits.values())}.",
                id="resume-edited",
            )

    def _edits_in(self, groups: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
        """With no record, the loaded optimizer still shows its own old settings."""
        for group, asked in zip(groups, self._asked, strict=True):
            for key in sorted(asked.keys() & group.keys() & ParameterGroup.model_fields.keys()):
                old, new = group["initial_lr" if key == "lr" else key], asked[key]
                if (list(old) != list(new)) if key == "betas" else (old != new):
                    yield f"optimizer.{key}", f"optimizer.{key} {old} → {new}"


def _last_factor(state: State, scheduler: LambdaLR) -> float:
    """The schedule's factor for the next batch. Composer works it out before it counts the last one."""
    now = state.timestamp
    state.timestamp = _one_batch_earlier(now)
    try:
        return scheduler.lr_lambdas[0](0)
    finally:
        state.timestamp = now


def _one_batch_earlier(now: Timestamp) -> Timestamp:
    if not (batches := int(now.batch)):
        return now
    return now.copy(
        batch=batches - 1,
        batch_in_epoch=max(int(now.batch_in_epoch) - 1, 0),
        sample=int(now.sample) * (batches - 1) // batches,
        token=int(now.token) * (batches - 1) // batches,
    )
