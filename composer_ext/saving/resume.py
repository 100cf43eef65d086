"""What Composer's loading lacks for a resumed run to be the unbroken run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Logger, State, Trainer
from composer.utils import parse_uri, partial_format, reproducibility
from torch import nn

from composer_ext.errors import ComposerExtError
from composer_ext.saving.saver import CheckpointSaver

_DEVICE_HINT = "device_hint"


class Loading(Callback):
    """Loads a local checkpoint as what it is, full or sharded, whichever kind the run saves.

    It comes after the callbacks that shard the model and that finish an interrupted save.
    """

    def __init__(self, load_path: str | None, saver: CheckpointSaver | None) -> None:
        self._load_path, self._saver = load_path, saver
        self._until_loaded = ExitStack()

    def before_load(self, state: State, logger: Logger) -> None:
        source, config = self._local_source(state), state.fsdp_config
        if config is None:
            if source and source.is_dir():
                raise ComposerExtError(
                    f"{source} can't be loaded into a model that is not sharded.",
                    "It is a folder, as a sharded checkpoint is.",
                    "Set `fsdp_config.state_dict_type: sharded`, which works on one device too.",
                )
            return
        if source:
            self._until_loaded.callback(setattr, config, "state_dict_type", config.state_dict_type)
            config.state_dict_type = "sharded" if source.is_dir() else "full"
        if config.state_dict_type == "full":
            hook = state.model.register_load_state_dict_pre_hook(_leave_missing_keys_missing)
            self._until_loaded.callback(hook.remove)
            # torch looks for its device among the optimizer's tensors, and SGD without momentum has none.
            optimizer = state.optimizers[0]
            optimizer.param_groups[0][_DEVICE_HINT] = state.device.tensor_to_device(torch.zeros(1))
            self._until_loaded.callback(lambda: optimizer.param_groups[0].pop(_DEVICE_HINT, None))

    def after_load(self, state: State, logger: Logger) -> None:
        self._until_loaded.close()

    def _local_source(self, state: State) -> Path | None:
        if self._saver and self._saver.resumes_from:
            return self._saver.resumes_from
        if self._load_path is None or parse_uri(self._load_path)[0]:
            return None
        return Path(partial_format(self._load_path, run_name=state.run_name, rank=0))


def _leave_missing_keys_missing(model: nn.Module, loaded: dict[str, Any], *_: Any) -> None:
    """Under FSDP2, torch fills the gaps in a full checkpoint with the model's own weights, so a strict load passes."""
    for name, parameter in model.named_parameters():
        if loaded.get(name) is parameter:
            del loaded[name]


class RandomState(Callback):
    """Restores the random state just before a resumed run first needs it."""

    def __init__(self, saved: list[dict[str, Any]]) -> None:
        self._saved: list[dict[str, Any]] | None = saved

    def _restore(self, state: State, logger: Logger) -> None:
        # Not sooner, since starting a dataloader draws a number.
        if self._saved:
            reproducibility.load_rng_state(self._saved)
            self._saved = None

    # The second comes first when the checkpoint was saved on an epoch's last batch.
    after_dataloader = epoch_end = _restore


def restore_random_state(trainer: Trainer) -> None:
    """Within an epoch, Composer does so only while it skips batches, which it does not for a dataset with state."""
    state = trainer.state
    # Private, but the only place that has the loaded state.
    if trainer._rng_state and "train" in state.dataset_resumption and state.timestamp.batch_in_epoch > 0:
        state.callbacks.append(RandomState(trainer._rng_state))
        trainer._rng_state = None
