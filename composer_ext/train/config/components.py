"""Schedulers, callbacks, loggers and algorithms by name.

Their keywords are checked against components.json, which scripts/make_reference.py writes from the classes'
signatures, so that a mistake shows beside all the others and without importing Composer.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from composer_ext.core.unsupported import FOUNDRY_ROUTE
from composer_ext.core.validation import Problem
from composer_ext.errors import did_you_mean

SIGNATURES = Path(__file__).with_name("components.json")

# Of Composer's classes, those that apply to a language model and can't be made to run a command.
CLASSES = {
    "scheduler": {
        "constant": "composer.optim.ConstantScheduler",
        "constant_with_warmup": "composer.optim.ConstantWithWarmupScheduler",
        "cosine": "composer.optim.CosineAnnealingScheduler",
        "cosine_with_warmup": "composer.optim.CosineAnnealingWithWarmupScheduler",
        "cosine_with_warm_restarts": "composer.optim.CosineAnnealingWarmRestartsScheduler",
        "exponential": "composer.optim.ExponentialScheduler",
        "linear_decay": "composer.optim.LinearScheduler",
        "linear_decay_with_warmup": "composer.optim.LinearWithWarmupScheduler",
        "multistep": "composer.optim.MultiStepScheduler",
        "multistep_with_warmup": "composer.optim.MultiStepWithWarmupScheduler",
        "polynomial": "composer.optim.PolynomialScheduler",
        "polynomial_with_warmup": "composer.optim.PolynomialWithWarmupScheduler",
        "step": "composer.optim.StepScheduler",
        "warmup_stable_decay": "composer_ext.optim.schedule.WarmupStableDecayScheduler",
    },
    "algorithms": {
        "ema": "composer.algorithms.EMA",
        "gradient_clipping": "composer_ext.parallel.gradient_norm.GradientClipping",
        "layer_freezing": "composer.algorithms.LayerFreezing",
        "low_precision_layernorm": "composer.algorithms.LowPrecisionLayerNorm",
        "sam": "composer.algorithms.SAM",
        "swa": "composer.algorithms.SWA",
    },
    "callbacks": {
        "early_stopper": "composer.callbacks.EarlyStopper",
        "environment_check": "composer_ext.EnvironmentCheck",
        "fp8_monitor": "composer_ext.FP8Monitor",
        "hf_checkpointer": "composer_ext.train.export.callback.HFCheckpointer",
        "load_checkpoint": "composer.callbacks.LoadCheckpoint",
        "lr_monitor": "composer.callbacks.LRMonitor",
        "memory_monitor": "composer.callbacks.MemoryMonitor",
        "memory_snapshot": "composer.callbacks.MemorySnapshot",
        "nan_monitor": "composer.callbacks.NaNMonitor",
        "oom_observer": "composer.callbacks.OOMObserver",
        "optimizer_monitor": "composer.callbacks.OptimizerMonitor",
        "runtime_estimator": "composer.callbacks.RuntimeEstimator",
        "speed_monitor": "composer.callbacks.SpeedMonitor",
        "system_metrics_monitor": "composer.callbacks.SystemMetricsMonitor",
        "threshold_stopper": "composer.callbacks.ThresholdStopper",
    },
    "loggers": {
        "cometml": "composer.loggers.CometMLLogger",
        "file": "composer.loggers.FileLogger",
        "in_memory_logger": "composer.loggers.InMemoryLogger",
        "inmemory": "composer.loggers.InMemoryLogger",
        "mlflow": "composer.loggers.MLFlowLogger",
        "mosaicml": "composer.loggers.MosaicMLLogger",
        "neptune": "composer.loggers.NeptuneLogger",
        "tensorboard": "composer.loggers.TensorboardLogger",
        "wandb": "composer_ext.compat.wandb_logger.WandBLogger",
    },
    "profiler": {
        "profiler": "composer.profiler.Profiler",
        "schedule": "composer.profiler.cyclic_schedule",
        "json_trace_handler": "composer.profiler.JSONTraceHandler",
    },
}
_ONLY_IN_FOUNDRY = {
    "scheduler": "inv_sqrt_with_warmup",
    "algorithms": "alibi gated_linear_units",
    "callbacks": "async_eval curriculum_learning dataset_swap env_logging eval_output_logging fdiff_metrics "
    "generate_callback global_lr_scaling kill_loss_spike layer_freezing loss_perp_v_len "
    "mbmoe_tok_per_expert mono_checkpoint_saver run_timeout scheduled_gc",
}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "array": (list, tuple),
    "boolean": (bool,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
}
_TYPE_WORDS = {"array": "a list", "boolean": "true or false", "object": "a mapping", "string": "text"}
_TYPE_WORDS |= {"integer": "a whole number", "number": "a number", "null": "null"}

TIME_PATTERN = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,2})?(ep|ba|sp|tok|dur|iter|sec)$|^([0-9]+[hms])+$"
TIME_ADVICE = "Give a number and a unit: 100ba, 2ep, 512sp, 1e9tok or 0.1dur."


@cache
def signatures() -> dict[str, dict[str, Any]]:
    """For each section and name, a JSON Schema of the keywords."""
    return json.loads(SIGNATURES.read_text(encoding="utf-8"))


def name_problem(section: str, name: object, also: tuple[str, ...] = ()) -> str | None:
    if name in (names := [*CLASSES[section], *also]):
        return None
    if name in _ONLY_IN_FOUNDRY.get(section, "").split():
        return f"composer-ext leaves {name} to llm-foundry. {FOUNDRY_ROUTE}"
    for other in ("algorithms", "callbacks", "loggers"):
        if str(name) in CLASSES[other] or (other, name) == ("algorithms", "fp8_ckpt"):
            return f"`{name}` belongs under `{other}`."
    return f"Unknown name `{name}`. {did_you_mean(name, names)}"


def keyword_problems(section: str, name: str, keywords: Any, also: tuple[str, ...] = ()) -> Iterator[Problem]:
    """What is wrong with the keywords of a known component. `also` are keys that the caller checks."""
    if not isinstance(keywords, Mapping):
        yield "", f"Expected a mapping of keys, got {keywords!r}."
        return
    signature = signatures()[section][name]
    known = signature["properties"]
    for key, value in keywords.items():
        if key in known:
            if text := _value_problem(value, known[key]):
                yield key, text
        elif key not in also and not signature["additionalProperties"]:
            yield str(key), f"Unknown key. {did_you_mean(key, [*known, *also]) or f'{name} takes none.'}"
    for key in signature["required"]:
        if key not in keywords:
            yield key, "This key is required."


def with_numbers(section: str, name: str, keywords: Any) -> Any:
    """The keywords, with text read as a number where only a number fits: `${oc.env:...}` always gives text."""
    if not isinstance(keywords, Mapping) or name not in CLASSES[section]:
        return keywords
    result = dict(keywords)
    for key, schema in signatures()[section][name]["properties"].items():
        kinds = {*schema.get("type", [])} - {"null"}
        if kinds and kinds <= {"integer", "number"} and isinstance(result.get(key), str | float):
            with suppress(ValueError):
                number = float(result[key])
                result[key] = int(number) if "integer" in kinds and number.is_integer() else number
    return result


def _value_problem(value: Any, schema: dict[str, Any]) -> str | None:
    kinds = schema.get("type", [])
    fits = not kinds or any(type(value) in _PYTHON_TYPES[kind] for kind in kinds)
    if "pattern" in schema and (not fits or (isinstance(value, str) and not re.search(schema["pattern"], value))):
        return f"`{value}` is not a time. {TIME_ADVICE}"
    if not fits:
        return f"Expected {' or '.join(_TYPE_WORDS[kind] for kind in kinds)}, got {value!r}."
    if "enum" in schema and value not in schema["enum"]:
        return f"`{value}` is not valid here. {did_you_mean(value, map(str, schema['enum']))}"
    if "exclusiveMinimum" in schema and not value > schema["exclusiveMinimum"]:
        return f"Expected more than {schema['exclusiveMinimum']}, got {value!r}."
    items = value if "items" in schema and isinstance(value, list) else []
    return next(filter(None, (_value_problem(item, schema["items"]) for item in items)), None)
