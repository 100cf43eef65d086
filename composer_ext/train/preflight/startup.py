"""The start of a run, on trial: import what it imports, build its model on the meta device, and size it."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from composer_ext.environment.blame import blame
from composer_ext.environment.facts import Import
from composer_ext.environment.findings import Finding
from composer_ext.environment.import_trial import importing
from composer_ext.environment.imports import TE_MODULE, patience
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.environment.layers import Widths, candidates_of
from composer_ext.train.config.data import BUILTIN
from composer_ext.train.config.model import HFConfig
from composer_ext.train.config.run import RunConfig
from composer_ext.train.preflight.hub import hub_file

if TYPE_CHECKING:
    from composer_ext.train.models.language_model import LanguageModel

_SECONDS_TO_PLAN = 900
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
    memory: Finding | None = None


@dataclass(frozen=True)
class Machines:
    """Where memory is to be judged. None stands for this machine's GPUs."""

    gpu: str | None = None
    world_size: int | None = None


def start_in_child(config: RunConfig | None, machines: Machines | None = None) -> Startup:
    """TE is hidden there, as it has a trial of its own."""
    seconds = patience()
    limit = 20 * seconds + (_SECONDS_TO_PLAN if machines else 0)
    child = call_in_child(f"{__name__}:_stages", config, machines, seconds, seconds=limit, hidden=[TE_MODULE])
    return _startup(child.padded())


def start_here(config: RunConfig | None, machines: Machines | None = None) -> Startup:
    """For a process that is about to import all this anyway."""
    reached: list[object] = []
    try:
        for stage in _stages(config, machines):
            reached.append(stage)
    except Exception as error:
        reached.append(Raised.of(error))
    return _startup(reached)


def _startup(stages: list) -> Startup:
    if isinstance(raised := stages[0], Raised):
        return Startup(Import(excerpt(raised.text).rstrip("."), culprit=blame(raised)))
    if isinstance(stages[1], Raised):
        return Startup(Import(), stages[1])
    if isinstance(memory := stages[2], Raised):
        memory = Finding("not-checked", "info", f"Memory was not checked: {excerpt(memory.text)}")
    return Startup(Import(), stages[1], memory)


def _stages(config: RunConfig | None, machines: Machines | None, patience: int | None = None) -> Iterator[object]:
    """It yields once when the imports are done, then the model's shapes, and then the finding on memory."""
    with importing(patience) if patience else nullcontext():
        for module in ("composer", "composer_ext.train.run"):
            importlib.import_module(module)
        for module in _later_imports(config) if config else ():
            importlib.import_module(module)
    yield None
    model = _model(config) if config else None
    yield Shapes(tuple(name for name, _ in model.named_modules()), candidates_of(model)) if model else None
    yield _memory(config, machines, model) if config and machines else None


def _later_imports(config: RunConfig) -> Iterator[str]:
    """What only some runs import, and only once they are under way."""
    from composer_ext.train.data.mds import is_mds

    if isinstance(config.model, HFConfig):
        yield from ("transformers", "composer_ext.train.models.hf")
    sources = [source for loader in (config.train_loader, *config.eval_loaders) for source in loader.dataset.sources]
    if any(source.local != BUILTIN and is_mds(source) for source in sources):
        yield "streaming"
    if any(loader.dataset.hf_name for loader in (config.train_loader, *config.eval_loaders)):
        yield "datasets"
    yield from (module for name, module in _LOGGER_MODULES.items() if name in config.loggers)


def _model(config: RunConfig) -> "LanguageModel | None":
    from composer_ext.train.context import prepare_model
    from composer_ext.train.models.build import build_model

    settings = config.model
    if isinstance(settings, HFConfig):
        # A check downloads nothing, and runs no model's own code.
        file = hub_file(settings.pretrained_model_name_or_path, "config.json")
        if settings.trust_remote_code or not file or not file.is_file():
            return None
        settings = settings.model_copy(update={"pretrained_model_name_or_path": str(file.parent)})
    with warnings.catch_warnings(action="ignore"):  # The run gives them when it builds its own.
        model = build_model(settings, meta=True, weights=False, eos_token_id=0)
        prepare_model(model, config)
    return model


def _memory(config: RunConfig, machines: Machines, model: "LanguageModel | None") -> Finding | None:
    import torch

    if machines.gpu is None and not torch.cuda.is_available():
        return None
    if model is None:
        message = "Memory was not checked: the model's config.json is not here, or it has code of its own."
        return Finding("not-checked", "info", message, "`composer-ext plan YAML` builds any model.")
    from composer_ext.train.plan_request import PlanRequest
    from composer_ext.train.preflight.memory import memory_finding

    return memory_finding(config, PlanRequest(gpu=machines.gpu, world_size=machines.world_size), model)
