"""YAML text to plain data, with the line and the cause of whatever is wrong."""

import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_ext.errors import ComposerExtError
from composer_ext.train.config.overrides import NAMED_SECTIONS, by_name, merged

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 20_000
MAX_REFERENCES = 5_000
# Spaces and punctuation marks in and after references, over the whole config.
MAX_PIECES = 8 * MAX_REFERENCES

# The parser that OmegaConf uses, so that both accept the same text.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# What comes along from a web page, and what YAML would misread or blame on another line.
_PASTED = (
    (r"^[ -]*(\w+:)?\xa0", "It has a non-breaking space, which YAML takes for a letter.", "Retype its spaces."),
    (r"^```", "It is a Markdown code fence.", "Remove the lines with ```."),
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise past_limit(str(path), f"It is larger than {MAX_BYTES // 2**20} MiB.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ComposerExtError(
            f"Can't read {path}.", f"{error.strerror}.", "Give a YAML file.", id="yaml-unreadable"
        ) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ComposerExtError(
            f"Can't read {path}, line {line}.",
            "The file is not in UTF-8.",
            "Save it with the UTF-8 encoding.",
            id="yaml-encoding",
        ) from None


def parse_mapping(text: str, source: str) -> dict[str, Any]:
    """The mapping in `text`, with `${...}` left as it is. `source` names the text in messages."""
    _check_pasted(text, source)
    try:
        _check_shape(text, source)
        settings: Any = OmegaConf.to_container(OmegaConf.create(text, max_yaml_expanded_nodes=MAX_NODES))
    except RecursionError:
        raise too_deep(source) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        fix = "Keys are plain names, and a reference is written ${section.key}."
        raise ComposerExtError(f"Can't read {source}, key {error.full_key}.", cause, fix, id="yaml-reference") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:  # The last three: a tag on the wrong value.
        raise ComposerExtError(
            f"Can't read {source}.", str(error).splitlines()[0], "Write plain YAML.", id="yaml-syntax"
        ) from None
    return settings


def past_limit(source: str, cause: str) -> ComposerExtError:
    return ComposerExtError(
        f"{source} is past the limits of a config.", cause, "docs/training.md states the limits.", id="yaml-limits"
    )


def too_deep(source: str) -> ComposerExtError:
    return past_limit(source, f"It nests deeper than {MAX_DEPTH} levels.")


def check_references(value: str, source: str) -> int:
    """Count the pieces that OmegaConf's parser would meet. It is slow on many, and far slower on nested ones."""
    if "${" not in value:
        return 0
    inside = value[value.index("${") :]
    steps = (1 if bracket in "{[" else -1 for bracket in re.findall(r"[][{}]", inside))
    if max(accumulate(steps, lambda depth, step: max(depth + step, 0))) > MAX_DEPTH:
        raise too_deep(source)
    return len(re.findall(r"[^\w.]", inside)) + value.count("\\")


def too_many_references(source: str) -> ComposerExtError:
    limits = f"{MAX_NODES} values, {MAX_REFERENCES} references or {MAX_BYTES // 2**20} MiB"
    return past_limit(source, f"With its references followed, it has more than {limits}.")


def _check_pasted(text: str, source: str) -> None:
    for pattern, cause, fix in _PASTED:
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            raise ComposerExtError(f"Can't read {source}, line {line}.", cause, fix, id="yaml-syntax")


def _check_shape(text: str, source: str) -> None:
    # On the parser's events, since building a very deep tree overflows libyaml's stack.
    depth = pieces = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        if depth == 0 and isinstance(event, yaml.NodeEvent) and not isinstance(event, yaml.MappingStartEvent):
            raise ComposerExtError(
                f"{source} is not a config.",
                "It does not hold `key: value` lines.",
                "See yamls/quickstart.yaml.",
                id="yaml-not-config",
            )
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise too_deep(source)
        if count > 2 * MAX_NODES:
            raise past_limit(source, f"It has more than {MAX_NODES} keys and values.")
        pieces += check_references(event.value, source) if isinstance(event, yaml.ScalarEvent) else 0
        if pieces > MAX_PIECES:
            raise too_many_references(source)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> ComposerExtError:
    problem, lines = error.problem or "", text.splitlines()
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line = lines[number]
    if problem.startswith(("YAML node expansion", "YAML aliases expand")):
        return past_limit(source, f"It expands a hundredfold through aliases, or past {MAX_NODES} keys and values.")
    if "nesting depth" in problem:  # libyaml reads ahead, and meets its own limit first.
        return too_deep(source)
    if (key := problem.removeprefix("found duplicate key ")) != problem:
        cause, fix = f"The key `{key}` appears twice.", _merged_form(key, text, source) or "Keep one of the two."
    elif "\t" in line[: len(line) - len(line.lstrip())]:
        cause, fix = "The line is indented with a tab, which YAML forbids.", "Indent with spaces."
    elif "constructor for the tag" in problem:
        cause, fix = "The line has a `!` tag, and a config never builds objects or runs code.", "Remove the tag."
    else:
        started = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"YAML: {problem}{started}.\n{line.strip()[:200]}"
        fix = "Check the indentation, brackets and quotes here and on the line above."
    return ComposerExtError(
        f"Can't read {source}{f', line {number + 1}' if len(lines) > 1 else ''}.", cause, fix, id="yaml-syntax"
    )


def _merged_form(key: str, text: str, source: str) -> str | None:
    """Advice for `algorithms: [fp8_ckpt]` pasted into a file that has algorithms already."""
    document: Any = yaml.compose(text, _LOADER)
    sections = [value for name, value in document.value if name.value == key]
    if key in NAMED_SECTIONS and len(sections) > 1:
        with suppress(ComposerExtError):
            together: dict[str, Any] = {}
            for section in sections:
                alone = yaml.MappingNode("tag:yaml.org,2002:map", [(yaml.compose("value"), section)])
                together = merged(together, by_name(parse_mapping(yaml.serialize(alone), source)["value"], key))
            return "Write them as one:\n" + yaml.safe_dump({key: together}, sort_keys=False).rstrip()
    return None
