"""Export's part in a run: the description goes into each checkpoint, and `hf_checkpointer` is built."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from composer import Callback, Logger, State
from composer.callbacks import CheckpointSaver
from composer.utils import dist
from composer.utils.checkpoint import glob_filter
from torch import Tensor

from composer_ext.errors import ComposerExtError, missing_extra
from composer_ext.train.config.run import RunConfig
from composer_ext.train.data.tokenizer import Tokenizer
from composer_ext.train.export.description import KEY, Description, describe
from composer_ext.train.export.options import NAME


def export_callbacks(config: RunConfig, model: Any, tokenizer: Tokenizer) -> list[Callback]:
    """They belong after the saver, so that an export that fails does not cost the run its checkpoint."""
    if not (config.save_folder or NAME in config.callbacks):
        return []
    description = describe(config, model, tokenizer)
    if NAME not in config.callbacks:
        return [Describing(description)]
    if not find_spec("transformers"):
        raise missing_extra(NAME, "transformers", "hf")
    from composer_ext.train.export.callback import HFCheckpointer

    return [Describing(description), HFCheckpointer(description, **config.callbacks[NAME])]


def export_now(state: State, *, may_overwrite: bool = True) -> None:
    from composer_ext.train.export.callback import HFCheckpointer

    [checkpointer] = (callback for callback in state.callbacks if isinstance(callback, HFCheckpointer))
    checkpointer.export(state, may_overwrite=may_overwrite)


def export_if_missing(config: RunConfig, state: State) -> None:
    """A run may be killed between its last save and its last export."""
    try:
        if NAME in config.callbacks:
            export_now(state, may_overwrite=False)
    except ComposerExtError as error:
        if error.id != "export-exists":
            raise


class Describing(Callback):
    """A saver's `ignore_keys` may be a function that edits the state dict. It alone reaches a weights-only save too."""

    def __init__(self, description: Description) -> None:
        self._description = description

    def init(self, state: State, logger: Logger) -> None:
        for saver in state.callbacks:
            if isinstance(saver, CheckpointSaver) and dist.get_global_rank() == 0:
                saver.ignore_keys = partial(_add, self._description.packed(), saver.ignore_keys)


def _add(packed: Tensor, ignore_keys: Any, state_dict: dict[str, Any]) -> None:
    state_dict["state"]["integrations"][KEY.rpartition(".")[2]] = packed
    if ignore_keys:
        glob_filter(ignore_keys)(state_dict)
