"""Write what is generated from the code: the components' keywords, the JSON Schema and the reference pages.

Run it after changing an option: python scripts/make_reference.py
"""

import inspect
import json
import sys
import types
import typing
from collections import abc
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import composer
from composer import Time

from composer_ext.core.options import Options
from composer_ext.environment.findings import IDS
from composer_ext.train.config.components import CLASSES, SIGNATURES, TIME_PATTERN
from composer_ext.train.config.run import RunConfig

ROOT = Path(__file__).parents[1]
Schema = dict[str, Any]

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null", dict: "object"}
_KINDS |= {abc.Mapping: "object", list: "array", tuple: "array", abc.Sequence: "array"}
# Composer checks these only once training has started, or never: a negative threshold turns the gradients round.
_LIMITS: dict[str, Schema] = {
    "clipping_type": {"enum": ["adaptive", "norm", "value"]},
    "clipping_threshold": {"exclusiveMinimum": 0},
    "decay_type": {"enum": ["linear", "cosine", "sqrt"]},
    "monitor": {"enum": ["LanguageCrossEntropy", "LanguagePerplexity"]},
}
_NAMED = ("algorithms", "callbacks", "loggers")
_FINDINGS = """# Findings

What [`composer-ext check`](checker.md) can report. `python scripts/make_reference.py` writes this page from the code.

| Id | Meaning |
|---|---|
"""
_INTRODUCTION = """# Options

Every key of a run's YAML. `python scripts/make_reference.py` writes this page from the code, together with
[yamls/schema.json](../yamls/schema.json) for editors. [Training](training.md) explains the file and its overrides.

The keys under `algorithms.fp8_ckpt` are also the keywords of `FP8Checkpointing`. A selector picks blocks: `all`,
`none`, an index, `first-N`, `last-N`, `middle-N`, `range-I-J` (which stops before J), or a list of these.
"""


def generated() -> dict[Path, str]:
    components = {section: {name: _keywords(it) for name, it in names.items()} for section, names in CLASSES.items()}
    schema = RunConfig.model_json_schema()
    options = Options.model_json_schema()
    schema["$defs"] |= {**options.pop("$defs"), "Options": options}
    return {
        SIGNATURES: _json_lines(components),
        ROOT / "yamls/schema.json": _json_lines(_for_editors(schema, components)),
        ROOT / "docs/options.md": _page(schema, components),
        ROOT / "docs/findings.md": _FINDINGS + "".join(f"| `{name}` | {text} |\n" for name, text in IDS.items()),
    }


def _json_lines(mapping: Schema) -> str:
    """JSON with one line for each second-level entry, so that a change reads well in a diff."""

    def entry(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(it)}" for key, it in value.items()) + "\n }"

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {entry(value)}" for key, value in mapping.items()) + "\n}\n"


def _keywords(path: str) -> Schema:
    """A JSON Schema of the keywords that YAML can give to a class."""
    component = resolve_name(path)
    namespace = vars(typing) | vars(composer) | vars(sys.modules[component.__module__])
    parameters = inspect.signature(component).parameters.values()
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    properties = {}
    for parameter in named:
        annotation = parameter.annotation
        schema = _values(eval(annotation, namespace) if isinstance(annotation, str) else annotation)
        if schema.get("type") not in ([], ["null"]) and parameter.name != "trace_handlers":
            properties[parameter.name] = schema | _LIMITS.get(parameter.name, {})
    return {
        "properties": properties,
        "required": [it.name for it in named if it.default is it.empty and it.name in properties],
        # A class with no keywords of its own shows its base's **kwargs, which go nowhere.
        "additionalProperties": bool(named) and any(it.kind is it.VAR_KEYWORD for it in parameters),
    }


def _values(annotation: Any) -> Schema:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    if Any in members or inspect.Parameter.empty in members:
        return {}
    origins = [str if typing.get_origin(it) is typing.Literal else typing.get_origin(it) or it for it in members]
    schema: Schema = {"type": sorted({_KINDS[origin] for origin in origins if origin in _KINDS})}
    if Time in origins:
        schema["pattern"] = TIME_PATTERN
    for member, origin in zip(members, origins, strict=True):
        if origin in (list, abc.Sequence) and typing.get_args(member):
            schema["items"] = _values(typing.get_args(member)[0])
    return schema


def _for_editors(schema: Schema, components: dict[str, dict[str, Schema]]) -> Schema:
    """The schema, widened to all the ways in which the loader lets a value be written."""
    properties, definitions = dict(schema["properties"]), dict(schema["$defs"])
    for section in _NAMED:
        entries = {name: {"type": "object", **keywords} for name, keywords in components[section].items()}
        if section == "algorithms":
            entries["fp8_ckpt"] = {"$ref": "#/$defs/Options"}
        entries = {name: {"anyOf": [entry, {"type": "boolean"}]} for name, entry in entries.items()}
        mapping = {"type": "object", "properties": entries, "additionalProperties": False}
        definitions[section] = {"anyOf": [mapping, {"enum": list(entries)}]}
        one = {"$ref": f"#/$defs/{section}"}
        properties[section] = {"anyOf": [one, {"type": "array", "items": one}], **_described(properties[section])}
    schedulers = [
        {**it, "type": "object", "properties": {"name": {"const": name}, **it["properties"]}}
        for name, it in components["scheduler"].items()
    ]
    properties["scheduler"] = {"anyOf": schedulers, **_described(properties["scheduler"])}
    widened = _widened({**schema, "properties": properties, "$defs": definitions})
    widened["$defs"]["reference"] = {"type": "string", "pattern": r"\$\{"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "composer-ext run", **widened}


def _described(schema: Schema) -> Schema:
    return {key: schema[key] for key in ("description", "default") if key in schema}


def _widened(node: Any, is_value: bool = False) -> Any:
    """Any value may be a `${...}` reference, a section may be empty, and a choice may be in either case."""
    if isinstance(node, list):
        return [_widened(item) for item in node]
    if not isinstance(node, dict):
        return node
    result: Schema = {}
    for key, child in node.items():
        if key in ("properties", "$defs"):
            result[key] = {name: _widened(it, is_value=key == "properties") for name, it in child.items()}
        elif key == "enum" and len(child) <= 8:
            result[key] = list(dict.fromkeys([*child, *(it.lower() for it in child if isinstance(it, str))]))
        elif key not in ("title", "discriminator"):
            result["anyOf" if key == "oneOf" else key] = child if key == "default" else _widened(child)
    if "properties" in result and not result.get("required") and "name" not in result["properties"]:
        result["type"] = ["object", "null"]
    if not is_value:
        return result
    rest = {key: value for key, value in result.items() if key not in _described(result)}
    forms = rest["anyOf"] if list(rest) == ["anyOf"] else [rest]
    if {"type": "string"} in forms and {"type": "integer"} in forms and any("items" in it for it in forms):
        forms += [{"type": "boolean"}]  # A selector may be `off` or `false`.
    forms += [{"type": "string"} for it in forms if it.get("items") == {"type": "string"}]  # One name for a list.
    return {**_described(result), "anyOf": [*forms, {"$ref": "#/$defs/reference"}]}


def _page(schema: Schema, components: dict[str, dict[str, Schema]]) -> str:
    definitions = schema["$defs"]
    seen: set[str] = set()
    lines = [_INTRODUCTION, *_tables("algorithms.fp8_ckpt", definitions["Options"], definitions, seen)]
    lines += _tables("", schema, definitions, seen)
    for section, names in components.items():
        lines += [f"## `{section}`: names and keywords", "", "| Name | Class | Keywords (required in bold) |"]
        lines += ["|---|---|---|"]
        for name, it in names.items():
            keywords = [f"**`{key}`**" if key in it["required"] else f"`{key}`" for key in it["properties"]]
            lines += [f"| `{name}` | `{CLASSES[section][name]}` | {', '.join(keywords)} |"]
        lines += [""]
    return "\n".join(lines)


def _tables(path: str, section: Schema, definitions: Schema, seen: set[str], variant: bool = False) -> list[str]:
    """A table of the section's keys, then one for each section inside it."""
    name = _type_of(section["properties"].get("name", {}), definitions)
    title = f"`{path}`{f' with `name` {name}' if variant else ''}" if path else "Top level"
    lines = [f"## {title}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    below = []
    for key, field in section["properties"].items():
        default = field.get("default", {})
        shown = (
            "required"
            if key in section.get("required", [])
            else ""
            if isinstance(default, dict)
            else f"`{_yaml(default)}`"
        )
        meaning = " ".join(field.get("description", "").split()).replace("|", "\\|")
        lines += [f"| `{key}` | {_type_of(field, definitions)} | {shown} | {meaning} |"]
        inner = _sections_in(field)
        for definition, suffix in inner.items():
            if definition not in seen:
                seen.add(definition)
                place = f"{path}.{key}{suffix}".lstrip(".")
                below += _tables(place, definitions[definition], definitions, seen, variant=len(inner) > 1)
    return [*lines, "", *below]


def _members(field: Schema) -> list[Schema]:
    return field.get("anyOf") or field.get("oneOf") or []


def _sections_in(field: Schema, suffix: str = "") -> dict[str, str]:
    found = {field["$ref"].rpartition("/")[2]: suffix} if "$ref" in field else {}
    for member in _members(field):
        found |= _sections_in(member, suffix)
    if isinstance(field.get("additionalProperties"), dict):
        found |= _sections_in(field["additionalProperties"], f"{suffix}.NAME")
    return found


def _type_of(field: Schema, definitions: Schema) -> str:
    if members := _members(field):
        words = [word for member in members for word in _type_of(member, definitions).split(", ")]
        return ", ".join(dict.fromkeys(word for word in words if word != "null"))
    if "enum" in field or "const" in field:
        return ", ".join(f"`{_yaml(value)}`" for value in field.get("enum", [field.get("const")]))
    kind = "object" if "$ref" in field else field.get("type", "any")
    return {"object": "mapping", "array": "list", "string": "text"}.get(kind, kind)


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    for file, text in generated().items():
        file.write_text(text, encoding="utf-8")
