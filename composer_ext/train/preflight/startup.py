"""The start of a run, on trial: import what it imports, and build its model on the meta device."""

import importlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from composer_ext.environment.blame import blame
from composer_ext.environment.facts import Import
from composer_ext.environment.import_trial import exit_when_stuck
from composer_ext.environment.imports import TE_MODULE, patience
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.environment.layers import Widths, linears_of
from composer_ext.train.config.data import BUILTIN
from composer_ext.train.config.model import HFConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.hub import hub_file

_LOGGER_MODULES = {name: name for name in ("wandb", "mlflow", "neptune", "tensorboard")} | {"cometml": "comet_ml"}


@dataclass(frozen=True)
class Shapes:
    modules: tuple[str, ...]
    linears: Widths


@dataclass(frozen=True)
class Startup:
    imports: Import
    model: Shapes | Raised | None = None
    """None where no model was built."""


def start_in_child(config: RunConfig | None) -> Startup:
    """TE is hidden there, as it has a trial of its own."""
    seconds = patience()
    child = call_in_child(f"{__name__}:_watched_stages", config, seconds, seconds=20 * seconds, hidden=[TE_MODULE])
    return _startup(child.padded())


def start_here(config: RunConfig | None) -> Startup:
    """For a process that is about to import all this anyway."""
    reached: list[object] = []
    try:
        for stage in _stages(config):
            reached.append(stage)
    except Exception as error:
        reached.append(Raised.of(error))
    return _startup(reached)


def _startup(stages: list) -> Startup:
    if isinstance(raised := stages[0], Raised):
        return Startup(Import(excerpt(raised.text).rstrip("."), culprit=blame(raised)))
    return Startup(Import(), stages[1])


def _watched_stages(config: RunConfig | None, seconds: int) -> Iterator[Shapes | None]:
    exit_when_stuck(seconds)
    return _stages(config)


def _stages(config: RunConfig | None) -> Iterator[Shapes | None]:
    """It yields once when the imports are done, and then the model's shapes."""
    for module in ("composer", "composer_ext.train.run"):
        importlib.import_module(module)
    for module in _later_imports(config) if config else ():
        importlib.import_module(module)
    yield None
    yield _shapes(config) if config else None


def _later_imports(config: RunConfig) -> Iterator[str]:
    """What only some runs import, and only once they are under way."""
    from composer_ext.train.data.mds import is_mds

    if isinstance(config.model, HFConfig):
        yield from ("transformers", "composer_ext.train.models.hf")
    sources = [source for loader in (config.train_loader, *config.eval_loaders) for source in loader.dataset.sources]
    if any(source.local != BUILTIN and is_mds(source) for source in sources):
        yield "streaming"
    yield from (module for name, module in _LOGGER_MODULES.items() if name in config.loggers)


def _shapes(config: RunConfig) -> Shapes | None:
    from composer_ext.train.models.build import build_model

    model = config.model
    if isinstance(model, HFConfig):
        # A check downloads nothing, and runs no model's own code.
        file = hub_file(model.pretrained_model_name_or_path, "config.json")
        if model.trust_remote_code or not file or not file.is_file():
            return None
        model = model.model_copy(update={"pretrained_model_name_or_path": str(file.parent)})
    with warnings.catch_warnings(action="ignore"):  # The run gives them when it builds its own.
        modules = dict(build_model(model, meta=True, weights=False, eos_token_id=0).named_modules())
    return Shapes(tuple(modules), linears_of(modules.items()))
