"""Composer's classes that don't survive a checkpoint as they are. They keep their names, which are keys in it."""

import warnings
from typing import Any

import torch
from composer import Event, Logger, State, Timestamp, algorithms, callbacks
from composer.algorithms.layer_freezing import freeze_layers
from composer.utils import dist


class SAM(algorithms.SAM):
    """Composer's wrapper hides the optimizer's moments from a save, so it is in place only during a batch."""

    def __init__(self, **keywords: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # That it can't resume.
            super().__init__(**keywords)

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BEFORE_LOAD, Event.AFTER_LOAD, Event.BATCH_START, Event.BATCH_END)

    def apply(self, event: Event, state: State, logger: Logger | None) -> None:
        if event == Event.BATCH_START:
            self._wrapper.global_step = int(state.timestamp.batch)
            state.optimizers = [self._wrapper]
            return
        if event == Event.BATCH_END:
            # Each rank has stepped away and back along its own gradient, and rounded differently. One replica is saved.
            for parameter in state.model.parameters() if state.is_model_ddp else ():
                dist.broadcast(parameter.detach(), src=0)
        else:
            # Before the load, this puts SAM's kind of gradient scaler in place. After it, the wrapper takes the loaded
            # parameter groups.
            scaler = state.scaler
            super().apply(event, state, logger)
            self._wrapper: Any = state.optimizers[0]
            if event == Event.AFTER_LOAD:
                state.scaler = scaler
            for group in self._wrapper.param_groups:
                group.update(rho=self.rho, epsilon=self.epsilon)
        state.optimizers = [self._wrapper.base_optimizer]


class SWA(algorithms.SWA):
    """Composer averages DDP's wrapper, whose names the model does not have yet when a checkpoint is loaded."""

    swa_scheduler: Any

    def __init__(self, **keywords: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # That it can't resume on several ranks.
            super().__init__(**keywords)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        model = state.model
        state.model = model.get_submodule("module") if state.is_model_ddp else model
        try:
            super().apply(event, state, logger)
        finally:
            state.model = model

    def state_dict(self) -> dict[str, Any]:
        # Composer removes `anneal_func` from the scheduler's state, and fails where a newer torch has left it out.
        scheduler, self.swa_scheduler = self.swa_scheduler, None
        try:
            state = super().state_dict()
        finally:
            self.swa_scheduler = scheduler
        if scheduler:
            state["swa_scheduler"] = {key: it for key, it in scheduler.state_dict().items() if key != "anneal_func"}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        average = {name.replace("module.module.", "module.", 1): it for name, it in (state["swa_model"] or {}).items()}
        super().load_state_dict({**state, "swa_model": average})


class LayerFreezing(algorithms.LayerFreezing):
    """torch can't save an optimizer that has lost parameters, so the frozen ones are out of it only during a batch."""

    _elapsed = 0.0

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.FIT_START, Event.BATCH_START, Event.BATCH_END, Event.EPOCH_END)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        groups = state.optimizers[0].param_groups
        if event == Event.BATCH_START:
            self._members = [group["params"] for group in groups]
            state.optimizers[0].zero_grad()  # Clipping would count a frozen layer's last gradient for ever.
            for group in groups:
                group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        elif event == Event.BATCH_END:
            for group, members in zip(groups, self._members, strict=True):
                group["params"] = members
        else:
            if event == Event.EPOCH_END:
                self._elapsed = float(state.get_elapsed_duration() or 0)
            depth, share = freeze_layers(state.model, [], self._elapsed, self.freeze_start, self.freeze_level)
            if event == Event.EPOCH_END:
                logger.log_metrics({"layer_freezing/layers_frozen": depth, "layer_freezing/percentage_frozen": share})

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self._elapsed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._elapsed = state.get("elapsed", 0.0)  # The first release could save only while nothing was frozen.


class EarlyStopper(callbacks.EarlyStopper):
    """Composer's forgets the best value at every resume, so a run that is often preempted would never stop."""

    best: Any
    best_occurred: Any

    def state_dict(self) -> dict[str, Any]:
        if self.best is None or self.best_occurred is None:
            return {"best": None}
        # One tuple: a sharded load asks for the keys of a run that has no best value yet.
        return {"best": (self.monitor, float(self.best), self.best_occurred.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        monitor, best, when = state.get("best") or (None, None, None)
        if monitor == self.monitor:
            self.best, self.best_occurred = torch.tensor(best), Timestamp()
            self.best_occurred.load_state_dict(when)


RESUMABLE: dict[type, type] = {
    callbacks.EarlyStopper: EarlyStopper,
    algorithms.SAM: SAM,
    algorithms.SWA: SWA,
    algorithms.LayerFreezing: LayerFreezing,
}
