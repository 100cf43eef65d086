"""Selectors, which pick blocks by position, and globs, which pick modules by name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import groupby

from composer_ext.errors import ComposerExtError, did_you_mean

Selector = str | int | list[str | int]

_TERM = re.compile(r"all|none|[0-9]{1,9}|(first|last|middle)-[0-9]{1,9}|range-[0-9]{1,9}-[0-9]{1,9}")
# YAML reads an unquoted `off` or `no` as false.
_SYNONYMS = {"false": "none", "off": "none", "no": "none", "true": "all", "on": "all", "yes": "all"}


def parse_selector(selector: object) -> list[str]:
    """The selector's terms, each in its standard spelling."""
    entries = selector if isinstance(selector, list | tuple) else [selector]
    words = [word.strip().lower() for entry in entries for word in str(entry).split(",")]
    terms = [_SYNONYMS.get(word, word) for word in words]
    for term in terms:
        if not _TERM.fullmatch(term):
            raise ComposerExtError(
                f"`{term}` is not a selector.",
                "A selector is all, none, an index, first-N, last-N, middle-N, range-I-J, or a list of these.",
                did_you_mean(term, ["all", "none", "first-N", "last-N", "middle-N", "range-I-J"]),
                id="selector-invalid",
            )
    return terms


def select(selector: object, count: int) -> set[int]:
    """The indices that a selector picks among `count` blocks. A term that picks nothing is an error."""
    picked: set[int] = set()
    for term in parse_selector(selector):
        indices = _indices(term, count)
        if not indices and not re.fullmatch(r"none|[a-z]+-0+", term):
            raise ComposerExtError(
                f"The selector `{term}` picks no block.",
                f"The model has {count} blocks, numbered from 0, and range-I-J stops before J.",
                "Correct the selector, or write `none`.",
                id="selector-empty",
            )
        picked.update(indices)
    return picked


def to_selector(indices: Iterable[int], count: int) -> Selector:
    """The shortest selector that picks `indices` among `count` blocks."""
    terms: list[str | int] = []
    for _, pairs in groupby(enumerate(sorted(set(indices))), key=lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        if len(run) == count:
            terms.append("all")
        elif run[0] == 0:
            terms.append(f"first-{len(run)}")
        elif run[-1] == count - 1:
            terms.append(f"last-{len(run)}")
        else:
            terms.append(f"range-{run[0]}-{run[-1] + 1}")
    return terms if len(terms) > 1 else terms[0] if terms else "none"


def match_globs(globs: Iterable[str], names: Iterable[str], option: str) -> set[str]:
    """The names that the globs match, whole or from any dot on. A glob that matches nothing is an error."""
    names = list(names)
    matched: set[str] = set()
    for glob in globs:
        hits = {name for name in names if any(_matches(name, glob, start) for start in ("", "*."))}
        if not hits:
            tails = {".".join(name.split(".")[-glob.count(".") - 1 :]) for name in names}
            raise ComposerExtError(
                f"`{glob}` under {option} matches nothing.",
                f"It is matched against module names such as `{names[-1] if names else ''}`.",
                f"Correct or remove it. {did_you_mean(glob, tails)}",
                id="glob-unmatched",
            )
        matched |= hits
    return matched


def _matches(name: str, glob: str, start: str) -> bool:
    # Only * and ? are wildcards: a bracket in a module's name stands for itself.
    return fnmatchcase(name, start + glob.replace("[", "[[]"))


def _indices(term: str, count: int) -> range:
    kind, *rest = term.split("-")
    match kind, [int(number) for number in rest]:
        case "all", _:
            start, stop = 0, count
        case "none", _:
            start, stop = 0, 0
        case "first", [size]:
            start, stop = 0, size
        case "last", [size]:
            start, stop = max(count - size, 0), count
        case "middle", [size]:
            start = max((count - 1) // 2 - size // 2, 0)
            stop = start + size
        case "range", [start, stop]:
            pass
        case _:
            start, stop = int(kind), int(kind) + 1
    return range(start, min(stop, count))
