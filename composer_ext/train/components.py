"""Building the scheduler, algorithms, callbacks, loggers and profiler that a config names."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from composer import Algorithm
from composer.profiler import Profiler

from composer_ext.algorithm import FP8Checkpointing
from composer_ext.core.validation import settings_error
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.run_context import RunContext
from composer_ext.train.config.components import CLASSES
from composer_ext.train.config.run import RunConfig
from composer_ext.train.saving.resumable import RESUMABLE


def build_named(section: str, entries: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    return [_build(section, name, keywords) for name, keywords in entries.items()]


def build_scheduler(config: RunConfig) -> Any:
    keywords = dict(config.scheduler)
    return _build("scheduler", keywords.pop("name"), keywords)


def build_algorithms(config: RunConfig, context: RunContext) -> list[Algorithm]:
    """fp8_ckpt comes last, so that it finds the model as other algorithms' surgery left it."""
    algorithms = build_named("algorithms", {name: it for name, it in config.algorithms.items() if name != "fp8_ckpt"})
    if (options := config.block_options) is not None:
        algorithms.append(FP8Checkpointing.within(context, options))
    return algorithms


def build_profiler(config: RunConfig) -> Profiler | None:
    if config.profiler is None:
        return None
    keywords = dict(config.profiler)
    schedule = _build("profiler", "schedule", keywords.pop("schedule", None) or {})
    handler = _build("profiler", "json_trace_handler", keywords.pop("json_trace_handler", None) or {})
    return _build("profiler", "profiler", {**keywords, "schedule": schedule, "trace_handlers": [handler]})


def _build(section: str, name: str, keywords: Mapping[str, Any]) -> Any:
    path = section if section in ("scheduler", name) else f"{section}.{name}"
    try:
        component = resolve_name(CLASSES[section][name])
        return RESUMABLE.get(component, component)(**keywords)
    except (ValueError, TypeError) as error:
        raise settings_error([(path, str(error))]) from None
    except ImportError as error:
        fix = f"Install it, or leave this out with {path}=false."
        raise ComposerExtError(
            f"{path} needs a package that is not installed.", str(error), fix, id="package-missing"
        ) from None
