"""`hf_checkpointer`: exporting during a run."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from composer import Callback, Event, Logger, State, Time
from composer.algorithms import EMA
from composer.utils import create_interval_scheduler, format_name_with_dist_and_time, parse_uri
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.console import notice
from composer_ext.core.validation import validate
from composer_ext.train.export.description import Description
from composer_ext.train.export.destination import Put, local_folder, require_empty, require_writable, store_folder
from composer_ext.train.export.gathering import on_first_rank
from composer_ext.train.export.options import CheckpointerOptions
from composer_ext.train.export.writing import AdapterExport, ModelExport
from composer_ext.train.saving.ranks import from_first_rank

_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT)


class HFCheckpointer(Callback):
    """As in llm-foundry, a LoRA run exports its adapters alone. `others` are llm-foundry's keys that are refused."""

    def __init__(
        self,
        description: Description,
        save_folder: str,
        save_interval: str | int | Time,
        huggingface_folder_name: str = "ba{batch}",
        precision: str | None = None,
        fp8: bool = False,
        overwrite: bool = True,
        **others: Any,
    ) -> None:
        given = {"save_folder": save_folder, "save_interval": save_interval, "precision": precision, "fp8": fp8}
        given |= {"huggingface_folder_name": huggingface_folder_name, "overwrite": overwrite}
        self._options = options = validate(CheckpointerOptions, given | others)
        self._is_due = create_interval_scheduler(options.save_interval)
        self._exported_batch: int | None = None
        self._export: AdapterExport | ModelExport
        if description.adapters and not options.fp8:
            self._export = AdapterExport(description, options.precision)
        else:
            self._export = ModelExport(description, options.precision, options.fp8)

    def fit_start(self, state: State, logger: Logger) -> None:
        """What would stop an export stops the run now, and not days later."""
        from_first_rank(lambda: require_writable(self._named(self._options.save_folder, state)))

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        super().run_event(event, state, logger)
        is_due = event == Event.FIT_END or (event in _EVENTS and self._is_due(state, event))
        if is_due and self._exported_batch != state.timestamp.batch.value:
            self.export(state)

    def export(self, state: State, *, may_overwrite: bool = True) -> None:
        self._exported_batch = state.timestamp.batch.value
        options = self._options
        folder = self._named(f"{options.save_folder.rstrip('/')}/huggingface/{options.huggingface_folder_name}", state)

        def write(weights: Mapping[str, Reader]) -> None:
            with _destination(folder, options.overwrite and may_overwrite) as put:
                summary = self._export.write(weights, put)
            notice(f"Wrote {folder}: {summary}.")

        with _averaged_weights(state):
            tensors: dict[str, Any] = get_model_state_dict(state.model)
            own = {key.removeprefix("model."): it for key, it in tensors.items() if not key.endswith("_extra_state")}
            on_first_rank(own, write)

    @staticmethod
    def _named(template: str, state: State) -> str:
        return format_name_with_dist_and_time(template, state.run_name, state.timestamp)


def _destination(folder: str, overwrite: bool) -> AbstractContextManager[Put]:
    if parse_uri(folder)[0]:
        return store_folder(folder, overwrite)
    if not overwrite:
        require_empty(Path(folder), "Choose another folder, or set `overwrite: true`.")
    return local_folder(Path(folder))


@contextmanager
def _averaged_weights(state: State) -> Iterator[None]:
    """With `ema`, a checkpoint holds the averaged weights, and so does an export."""
    averages = [
        it.ema_model
        for it in state.algorithms
        if isinstance(it, EMA) and it.ema_model and it.ema_started and not it.ema_weights_active
    ]
    for average in averages:
        average.swap_params(state.model)
    yield
    for average in averages:
        average.swap_params(state.model)
