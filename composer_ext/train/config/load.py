"""From a YAML file and `key=value` overrides to a checked config. Nothing here imports torch."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from composer_ext.core.validation import SettingsError, settings_error, validate
from composer_ext.errors import ComposerExtError, UsageError, did_you_mean
from composer_ext.train.config.overrides import NAMED_SECTIONS, by_name, with_value
from composer_ext.train.config.references import KeyPath, resolve, split_key, written_references
from composer_ext.train.config.run import RunConfig
from composer_ext.train.config.syntax import MAX_BYTES, MAX_DEPTH, parse_mapping, past_limit, read_text, too_deep

SHIPPED = Path(__file__).parents[2] / "yamls"

_MORE_THAN_ANY_SECTION = 2 * len(RunConfig.model_fields)
_OVERRIDE = re.compile(r"\s*([\w-]+(?:\.[\w-]+|\[[0-9]+\])*)\s*=(.*)", re.DOTALL)
# YAML would read a comment, a mapping, an alias or a list in these. In an argument they are a path or a glob.
_TEXT_NOT_YAML = re.compile(r"""[#!&*%@`|>]|(?![\[{'"]).*(\s#|:\s|:$|\n)|[\[{][^\[\]{}]*[\]}]\s*[^\s,\]}]""")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """The config in a file, or in the shipped YAML of that name."""
    return parse_config(read_yaml(path, overrides))


def parse_config(settings: Mapping[str, Any]) -> RunConfig:
    """Check plain data, and report every mistake at once."""
    # A hint for each of thousands of unknown keys would take minutes, and nobody would read them.
    if (first := _first_keys(settings)) != settings:
        try:
            validate(RunConfig, first)
        except SettingsError as error:
            if unknown := [(key, text) for key, text in error.problems if text.startswith("Unknown")]:
                raise settings_error([*unknown, ("...", "The keys after these were not checked.")]) from None
    try:
        return validate(RunConfig, settings)
    except OverflowError as error:
        raise settings_error([("model", f"A size is too large to work with: {error}.")]) from None


def _first_keys(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _first_keys(value) for key, value in islice(node.items(), _MORE_THAN_ANY_SECTION)}
    return [_first_keys(item) for item in node] if isinstance(node, list) else node


def read_yaml(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The file's settings with overrides applied and references resolved, but not checked against the schema."""
    changes = [parse_override(override) for override in overrides]
    file = find_yaml(path)
    written = parse_mapping(read_text(file), str(file))
    if not written:
        raise ComposerExtError(
            f"{file} is not a config.", "It has no settings.", "See yamls/quickstart.yaml.", id="yaml-not-config"
        )
    settings = _with_named_sections(written)
    for keys, value in changes:
        if len(keys) == 1 and keys[0] in NAMED_SECTIONS:
            value = by_name(value, keys[0]) or None
        settings = with_value(settings, keys, value)
    settings, referred = resolve(settings, str(file))
    referred |= written_references(written)  # A variable is still one after an override has removed its last use.
    _check_variables([keys for keys, _ in changes], referred)
    # Older llm-foundry YAMLs keep their variables at the top level.
    for name in {keys[0] for keys in referred if keys} & settings.keys() - RunConfig.model_fields.keys():
        settings = with_value(settings, ("variables", name), settings.pop(name))
    return _with_named_sections(settings)


def find_yaml(path: str | Path) -> Path:
    file = Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on an unknown user.
    shipped = {yaml.stem: yaml for yaml in SHIPPED.glob("*.yaml")}
    nearby: list[str] = []
    with suppress(OSError):
        if file.exists() and not file.is_dir():  # Perhaps a pipe, as from <(...).
            return file
        nearby += map(str, file.parent.glob("*.y*ml"))
    if (name := str(path).removesuffix(".yaml")) in shipped:
        return shipped[name]
    raise UsageError(
        f"There is no YAML file at {path}.",
        f"It is not a file, nor one of the shipped {', '.join(sorted(shipped))}.",
        did_you_mean(path, [*nearby, *shipped]),
        id="yaml-missing",
    )


def parse_override(override: str) -> tuple[KeyPath, Any]:
    """The keys and the value in `a.b=value`. The value is read as YAML."""
    if not (match := _OVERRIDE.fullmatch(override)):
        raise UsageError(
            f"`{override[:200]}` is not an override.",
            "An override is a dotted key, `=` and a value, as one argument.",
            "Write it like optimizer.lr=1e-4, and put quotes around one that has spaces or brackets.",
            id="override-invalid",
        )
    keys, text, source = split_key(match[1]), match[2].strip(), f"the override `{override[:200]}`"
    if len(keys) > MAX_DEPTH:
        raise too_deep(source)
    if len(text) > MAX_BYTES:
        raise past_limit(source, f"It is larger than {MAX_BYTES // 2**20} MiB.")
    if _TEXT_NOT_YAML.match(text):
        return keys, text
    try:
        value = parse_mapping(f"value: {text}", source).get("value")
    except ComposerExtError as error:
        raise UsageError(
            error.problem, error.cause, "Write the value as in YAML; quotes make it text.", id=error.id
        ) from None
    if text.startswith("{") and (tight := re.search(r"[{,]\s*([\w-]+):[^\s]", text)):
        raise UsageError(
            f"Can't read {source}.",
            f"`{tight[1]}:` has no space after it.",
            "Write {key: value}.",
            id="override-invalid",
        )
    return keys, value


def _with_named_sections(settings: dict[str, Any]) -> dict[str, Any]:
    """Each of algorithms, callbacks and loggers as a mapping, less the entries that are `false`."""
    result = dict(settings)
    for key in NAMED_SECTIONS:
        if key in settings and "${" not in (settings[key] if isinstance(settings[key], str) else ""):
            result[key] = {name: value for name, value in by_name(settings[key], key).items() if value is not False}
    return result


def _check_variables(changed: list[KeyPath], referred: set[KeyPath]) -> None:
    """A misspelt `variables.data_local=...` would otherwise train on the wrong data without a word."""
    used = {keys[1] for keys in referred if keys[:1] == ("variables",) and len(keys) > 1}
    unused = [keys[1] for keys in changed if keys[0] == "variables" and len(keys) > 1 and keys[1] not in used]
    if unused and ("variables",) not in referred:
        text = "Nothing in the file refers to this variable."
        raise settings_error([(f"variables.{name}", f"{text} {did_you_mean(name, used)}") for name in unused])
