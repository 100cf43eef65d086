"""Everything that a user's program may rely on, one line each in public_interface.txt.

A line may be added there, and never changed or removed.
"""

import ast
import contextlib
import inspect
import io
import json
import re
import tomllib
from dataclasses import fields
from pathlib import Path

import typer

import composer_ext
from composer_ext.cli.comparison.results import Comparison, Row
from composer_ext.cli.main import app, main
from composer_ext.core.options import Options
from composer_ext.environment.findings import IDS
from composer_ext.train.config.load import SHIPPED

PROMISED = Path(__file__).with_name("public_interface.txt")


def python_names():
    for name in composer_ext.__all__:
        for position, parameter in enumerate(inspect.signature(getattr(composer_ext, name)).parameters.values()):
            yield f"python {name} argument {position} {parameter.replace(annotation=parameter.empty)}"
    yield from (f"python FP8Checkpointing keyword {key}" for key in Options.model_fields)
    yield from (f"python ComposerExtError.{name}" for name in vars(composer_ext.ComposerExtError("", "", "")))
    yield f"python AdamMini.{composer_ext.AdamMini.print_partition.__name__}"


def commands():
    project = tomllib.loads((PROMISED.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"entry point {group} {name}" for group, names in project["entry-points"].items() for name in names)
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield from (f"command composer-ext {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"shipped yaml {file.stem}" for file in SHIPPED.glob("*.yaml"))
    yield from (f"finding {name}" for name in IDS)


def messages_and_variables():
    """The ids of errors and warnings, and the environment variables, wherever the source spells one."""
    for file in Path(composer_ext.__file__).parent.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        yield from (f"variable {name}" for name in re.findall(r'"(COMPOSER_EXT_[A-Z_]+)"', source))
        for call in ast.walk(ast.parse(source)):
            for keyword in call.keywords if isinstance(call, ast.Call) else ():
                if keyword.arg == "id" and isinstance(keyword.value, ast.Constant):
                    yield f"{'warning' if getattr(call.func, 'id', '') == 'warn' else 'error'} {keyword.value.value}"


def metrics():
    """Those that the docs name. The tests of the monitor and of the budget show that they are logged."""
    for page in (PROMISED.parents[1] / "docs").glob("*.md"):
        names = re.findall(r"`((?:fp8|fp8_ckpt|experts)/[a-z_]+|grad_norm)", page.read_text(encoding="utf-8"))
        yield from (f"metric {name}" for name in names)


def yaml_keys():
    schema = json.loads((SHIPPED / "schema.json").read_text(encoding="utf-8"))

    def walk(node, path):
        if not isinstance(node, dict):
            return
        if "default" in node and not isinstance(node["default"], dict):
            yield f"yaml {path} default {json.dumps(node['default'])}"
        yield from (
            f"yaml {path} value {value}" for value in node.get("enum", [node["const"]] if "const" in node else [])
        )
        for key, child in node.get("properties", {}).items():
            yield f"yaml {path}.{key}"
            yield from walk(child, f"{path}.{key}")
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for child in (
            *node.get("anyOf", []),
            *node.get("oneOf", []),
            *node.get("allOf", []),
            node.get("then"),
            node.get("items"),
        ):
            yield from walk(child, path)

    # The second loader has the first one's keys.
    same_as_train_loader = ("yaml .eval_loader.", "yaml .eval_loaders.")
    return (line.replace(" .", " ", 1) for line in walk(schema, "") if not line.startswith(same_as_train_loader))


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(arguments)
        except SystemExit as end:
            return end.code, output.getvalue()


def outputs():
    checked = run("check", "mpt-3b", "--gpu", "a100", "--json")
    planned = run("plan", "quickstart", "algorithms.fp8_ckpt.fp8.backend=none", "--gpu", "cpu", "--json", "--verbose")
    yield f"status {planned[0]} when fine"
    yield f"status {checked[0]} when the run can't work"
    yield f"status {run('check', '--no-such-flag')[0]} on wrong usage"
    yield from (f"json check findings.{key}" for key in json.loads(checked[1])["findings"][0])
    plan = json.loads(planned[1])
    yield from (f"json plan {key}" for key in plan)
    yield from (f"json plan {part}.{key}" for part in ("bytes_by_kind", "full_checkpointing") for key in plan[part])
    yield from (f"json plan modules.{key}" for key in plan["modules"][0])
    yield from (f"json compare comparisons.{field.name}" for field in fields(Comparison))
    yield from (f"json compare comparisons.variants.{field.name}" for field in fields(Row))


def interface():
    parts = (python_names, commands, messages_and_variables, metrics, yaml_keys, outputs)
    return {" ".join(line.split()) for part in parts for line in part()}


def test_the_interface_is_what_was_promised():
    promised, present = set(PROMISED.read_text(encoding="utf-8").splitlines()), interface()
    assert not promised - present, "This would break programs written against an earlier release."
    assert not present - promised, f"If these are to be kept for ever, add them to {PROMISED.name}."
