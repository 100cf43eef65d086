"""What Composer's loading lacks for a resumed run to be the unbroken run."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from composer import Callback, Logger, State, Trainer
from composer.utils import parse_uri, partial_format, reproducibility
from torch import nn
from torch.distributed.checkpoint import CheckpointException, FileSystemReader
from torch.optim import Optimizer

from composer_ext.compat.composer import take_loaded_rng_state
from composer_ext.compat.hf_peft import plain_name
from composer_ext.errors import ComposerExtError
from composer_ext.train.saving.ranks import first_failure
from composer_ext.train.saving.saver import CheckpointSaver

_DEVICE_HINT = "device_hint"
_MODEL = "state.model."
_TORCHS_LOAD_ERRORS = "loading state_dict|PytorchStreamReader|Missing optimizer state"


class Loading(Callback):
    """Loads a local checkpoint as what it is, full or sharded, whichever kind the run saves.

    It comes after the callbacks that shard the model and that finish an interrupted save. With `strict`, the checkpoint
    must have just the model's weights, and every moment of the optimizer: Composer checks that only for some kinds of
    load.
    """

    def __init__(self, load_path: str | None, saver: CheckpointSaver | None, strict: bool) -> None:
        self._load_path, self._saver, self._strict = load_path, saver, strict
        self._until_loaded = ExitStack()

    def before_load(self, state: State, logger: Logger) -> None:
        for callback in state.callbacks:
            if type(callback).state_dict is Callback.state_dict:  # It has no state, so it can't miss any.
                warnings.filterwarnings("ignore", f"{type(callback).__qualname__} is not in the state_dict")
        source, config = self._local_source(state), state.fsdp_config
        if source and source.is_dir():
            keys = FileSystemReader(source).read_metadata().state_dict_metadata
            names = (key.removeprefix(_MODEL) for key in keys if key.startswith(_MODEL))
            _require_weights(state.model, names, self._strict)
        else:
            hook = state.model.register_load_state_dict_pre_hook(partial(_check_loaded, self._strict))
            self._until_loaded.callback(hook.remove)
        if config is None:
            if source and source.is_dir():
                raise ComposerExtError(
                    f"{source} can't be loaded into a model that is not sharded.",
                    "It is a folder, as a sharded checkpoint is.",
                    "Set `fsdp_config.state_dict_type: sharded`, which works on one device too.",
                    id="checkpoint-sharded",
                )
            return
        if source:
            self._until_loaded.callback(setattr, config, "state_dict_type", config.state_dict_type)
            config.state_dict_type = "sharded" if source.is_dir() else "full"
        if config.state_dict_type == "full":
            # torch looks for its device among the optimizer's tensors, and SGD without momentum has none.
            optimizer = state.optimizers[0]
            optimizer.param_groups[0][_DEVICE_HINT] = state.device.tensor_to_device(torch.zeros(1))
            self._until_loaded.callback(lambda: optimizer.param_groups[0].pop(_DEVICE_HINT, None))
            if self._strict:
                self._until_loaded.callback(optimizer.register_load_state_dict_pre_hook(_check_moments).remove)

    def after_load(self, state: State, logger: Logger) -> None:
        self._until_loaded.close()

    def _local_source(self, state: State) -> Path | None:
        if self._saver and self._saver.resumes_from:
            return self._saver.resumes_from
        if self._load_path is None or parse_uri(self._load_path)[0]:
            return None
        return Path(partial_format(self._load_path, run_name=state.run_name, rank=0))


def _check_loaded(strict: bool, model: nn.Module, loaded: dict[str, Any], *_: Any) -> None:
    # Under FSDP2, torch has filled the gaps in a full checkpoint with the model's own weights.
    own = dict(model.named_parameters(remove_duplicate=False))
    _require_weights(model, (name for name, value in loaded.items() if value is not own.get(name)), strict)


def _check_moments(optimizer: Optimizer, loaded: dict[str, Any]) -> None:
    """Under FSDP2, torch has filled the gaps in a full checkpoint with the optimizer's own zeroed state."""
    for group, loaded_group in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
        for parameter, name in zip(group["params"], loaded_group["params"], strict=False):
            for key, own in optimizer.state.get(parameter, {}).items():
                if isinstance(own, torch.Tensor) and loaded["state"][name][key] is own:
                    raise _load_error(f"It has no `{key}` in the optimizer's state of {name}.")


def _require_weights(model: nn.Module, saved: Iterable[str], strict: bool) -> None:
    theirs, ours = (
        {name for name in names if not name.endswith("_extra_state")} for names in (saved, model.state_dict())
    )
    sides = {"model": sorted(ours - theirs), "checkpoint": sorted(theirs - ours)}
    # Also without `strict`: a model with only its unadapted layers loaded is neither the checkpoint's nor the base.
    unplaced = {plain_name(name): name for name in sides["checkpoint"]}
    if renamed := next((name for name in sides["model"] if plain_name(name) in unplaced), None):
        raise ComposerExtError(
            "The checkpoint and the model do not have LoRA on the same layers.",
            f"The checkpoint's {unplaced[plain_name(renamed)]} is the model's {renamed}.",
            "Run `composer-ext export CHECKPOINT FOLDER`. Then set model.pretrained_model_name_or_path=FOLDER "
            "model.pretrained=true load_path=null.",
            id="checkpoint-other-adapters",
        )
    differences = [f"Only the {side} has {names[0]} ({len(names)} in all)." for side, names in sides.items() if names]
    if strict and differences:
        raise ComposerExtError(
            "The checkpoint is not of this model.",
            " ".join(differences),
            "Use the `model` settings that it was saved with. To take only the weights that match, "
            "set `load_weights_only: true` and `load_strict_model_weights: false`.",
            id="checkpoint-mismatch",
        )


@contextmanager
def explaining_load_errors() -> Iterator[None]:
    """torch reports a damaged or unfit checkpoint with a traceback from every rank."""
    try:
        yield
    except KeyError as error:
        if not str(error).startswith("'model."):
            raise
        raise _load_error(f"It has no optimizer state for {error}, which was frozen then.") from error
    except (CheckpointException, UnpicklingError, EOFError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_TORCHS_LOAD_ERRORS, str(error)):
            raise
        _, cause = first_failure(error)
        raise _load_error(str(cause) or "The file is empty.") from error


def _load_error(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "The checkpoint can't be loaded.",
        cause,
        "Check that it is a whole Composer checkpoint, saved with the same model, optimizer and callbacks. "
        "`load_weights_only: true` needs only the model to be the same.",
        id="checkpoint-load",
    )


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
    within_epoch = "train" in state.dataset_resumption and state.timestamp.batch_in_epoch > 0
    if within_epoch and (saved := take_loaded_rng_state(trainer)):
        state.callbacks.append(RandomState(saved))
