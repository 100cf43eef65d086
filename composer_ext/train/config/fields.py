"""The field types of a run's top-level keys."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from string import Formatter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from composer_ext.callbacks.monitor_options import MonitorOptions
from composer_ext.core.options import Options
from composer_ext.core.validation import Problem, Section, SettingsError, problems_in, under, validation_error
from composer_ext.errors import did_you_mean
from composer_ext.train.config.checkpoint_names import CLOCKS, COUNTERS, MLFLOW_IDS, RANKS, SIZES
from composer_ext.train.config.components import TIME_ADVICE, keyword_problems, name_problem, with_numbers
from composer_ext.train.config.data import LoaderConfig
from composer_ext.train.config.overrides import by_name

_PLACEHOLDERS = {"run_name", *RANKS, *SIZES, *COUNTERS, *CLOCKS, *MLFLOW_IDS}
_OUR_SCHEMAS: dict[tuple[str, str], type[Section]] = {
    ("algorithms", "fp8_ckpt"): Options,
    ("callbacks", "fp8_monitor"): MonitorOptions,
}


def time_in(*units: str) -> BeforeValidator:
    """A length of time in one of Composer's `units`. A bare number counts epochs, as it does for Composer."""

    def check(value: Any) -> str:
        text = re.sub(r"[\s_]", "", str(value).lower()) + ("ep" if type(value) is int else "")
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?|\.[0-9]+)([a-z]+)", text)
        if "sec" in units and re.fullmatch(r"([0-9]{1,9}[hms])+", text):
            return text
        if not match or match[2] not in units:
            raise ValueError(f"`{value}` is not a time in {', '.join(units)}. {TIME_ADVICE}")
        amount = float(match[1])
        if match[2] == "dur" and amount > 1:
            raise ValueError(f"`{value}` is more than the whole run, which is 1dur.")
        if match[2] != "dur" and not amount.is_integer():
            raise ValueError(f"`{value}` is not a whole number of its unit.")
        return text if match[2] == "dur" else f"{int(amount)}{match[2]}"

    return BeforeValidator(check)


def named(section: str) -> BeforeValidator:
    """Algorithms, callbacks or loggers: a mapping from name to keywords, however it was written."""

    def check(value: Any) -> dict[str, Any]:
        try:
            entries = {name: with_numbers(section, name, it) for name, it in by_name(value, section).items()}
        except SettingsError as error:
            raise validation_error([(key.partition(".")[2], text) for key, text in error.problems]) from None
        _raise(item for name, keywords in entries.items() for item in under(name, _problems(section, name, keywords)))
        return entries

    return BeforeValidator(check)


def _problems(section: str, name: str, keywords: Any) -> Iterator[Problem]:
    if schema := _OUR_SCHEMAS.get((section, name)):
        try:
            schema.model_validate(keywords)
        except ValidationError as error:
            yield from problems_in(error)
    elif text := name_problem(section, name, also=("fp8_ckpt",) if section == "algorithms" else ()):
        yield "", text
    else:
        yield from keyword_problems(section, name, keywords)


def _scheduler(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected a mapping with a `name`, got {value!r}.")
    value = with_numbers("scheduler", str(value.get("name")), value)
    text = name_problem("scheduler", value["name"]) if "name" in value else "This key is required."
    _raise([("name", text)] if text else keyword_problems("scheduler", value["name"], value, also=("name",)))
    return value


def _profiler(value: Any) -> Any:
    if value:
        parts = ("schedule", "json_trace_handler")
        problems = list(keyword_problems("profiler", "profiler", value, also=parts))
        for part in parts if isinstance(value, Mapping) else ():
            problems += under(part, keyword_problems("profiler", part, value.get(part) or {}))
        _raise(problems)
    return value or None


def _loaders(value: Any) -> Any:
    if not isinstance(value, list):
        return LoaderConfig.model_validate(value)
    loaders, problems = [], []
    for index, loader in enumerate(value):
        try:
            loaders.append(LoaderConfig.model_validate(loader))
        except ValidationError as error:
            problems += under(str(index), problems_in(error))
    _raise(problems)
    return loaders


def _placeholders(text: str) -> str:
    """Composer would meet a misspelt one only at the first save, hours into the run."""
    for _, name, number_format, _ in Formatter().parse(text):
        if number_format:
            raise ValueError(f"Composer can't find checkpoints whose names have a format. Write `{{{name}}}`.")
        if name is not None and name not in _PLACEHOLDERS:
            raise ValueError(f"`{{{name}}}` is not a placeholder. {did_you_mean(name, _PLACEHOLDERS)}")
    return text


def _with_home(text: str) -> str:
    path = os.path.expanduser(text)  # noqa: PTH111  pathlib would fold the slashes of s3://bucket.
    if path.startswith("~"):
        raise ValueError(f"`{text.partition('/')[0]}` is no user's home. For a folder of that name, write `./{text}`.")
    return path


def _compile_keywords(value: Any) -> Any:
    try:
        Options.model_validate({"fp8": {"backend": "none"}, "compile": value})
    except ValidationError as error:
        _raise(("", text) for _, text in problems_in(error))
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Expected a whole number, got {str(value).lower()}.")
    return value


def _count_or_all(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError(f"Expected 1 or more, or -1 for all, got {value}.")
    return value


def _microbatch(value: Any) -> Any:
    text = str(value).strip().lower().removesuffix(".0")
    if text != "auto" and not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError(f"Expected `auto` or a whole number of 1 or more, got {value!r}.")
    return text if text == "auto" else int(text)


def _raise(problems: Iterable[Problem]) -> None:
    if problems := list(problems):
        raise validation_error(problems)


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
CountOrAll = Annotated[int, BeforeValidator(_not_boolean), AfterValidator(_count_or_all)]
Microbatch = Annotated[int | Literal["auto"], BeforeValidator(_microbatch)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Location = Annotated[Text, AfterValidator(_with_home)]
Template = Annotated[Location, AfterValidator(_placeholders)]
CompileKeywords = Annotated[dict[str, Any], AfterValidator(_compile_keywords)]
Interval = Annotated[str | int, time_in("ep", "ba", "sp", "tok", "dur", "sec")]
Scheduler = Annotated[dict[str, Any], BeforeValidator(_scheduler)]
Profiler = Annotated[dict[str, Any] | None, BeforeValidator(_profiler)]
Loaders = Annotated[LoaderConfig | list[LoaderConfig], BeforeValidator(_loaders)]
