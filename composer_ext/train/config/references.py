"""`${...}` in a config. OmegaConf resolves it, once it is known to be harmless and to end.

OmegaConf limits what YAML's aliases expand to, but not what references do, and it can't be told to use one resolver
only. A dozen lines that each refer nine times to the line before would fill any memory.
"""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from composer_ext.core.validation import Problem, settings_error
from composer_ext.errors import did_you_mean
from composer_ext.train.config.syntax import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_NODES,
    MAX_PIECES,
    MAX_REFERENCES,
    check_references,
    too_deep,
    too_many_references,
)

# Finding the nearest key is slow, so it is done for so many dangling references, among so many keys.
_MAX_HINTS, _MAX_SIBLINGS = 20, 500

KeyPath = tuple[str, ...]
_KEY = re.compile(r"\$\{\s*(\.*)([\w.\-\[\]]+)\s*\}")
# Of OmegaConf's resolvers only this one is let through: others import modules or parse text as further references.
_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env:[^${}]*\}")
_ESCAPED = re.compile(r"(?<!\\)\\\$\{")


def resolve(settings: dict[str, Any], source: str) -> tuple[dict[str, Any], set[KeyPath]]:
    """The settings with every reference replaced, and the keys that were referred to."""
    walk = _Walk(settings, source)
    if problems := list(dict.fromkeys(walk.visit(settings, (), ()))):
        raise settings_error(problems)
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2].strip('"')
        raise settings_error([(str(error.full_key), f"{cause}.")]) from None
    return resolved, walk.referred


def written_references(node: Any) -> set[KeyPath]:
    """The keys that references name from the top, whether or not they exist."""
    if isinstance(node, str):
        return {split_key(dotted) for dots, dotted in _KEY.findall(_ESCAPED.sub("", node)) if not dots}
    return {keys for child in _children(node).values() for keys in written_references(child)}


def split_key(dotted: str) -> KeyPath:
    """The parts of `a.b[0]` or `a.b.0`."""
    return tuple(re.findall(r"[^.\[\]]+", dotted))


class _Walk:
    """Follows every reference as resolving would, but only counts what it meets."""

    def __init__(self, root: dict[str, Any], source: str) -> None:
        self.root, self.source = root, source
        self.referred: set[KeyPath] = set()
        self.nodes = self.characters = self.references = self.hints = 0
        self._opened: dict[int, dict[str, Any]] = {}

    def visit(self, node: Any, path: KeyPath, inside: tuple[KeyPath, ...]) -> Iterator[Problem]:
        if path in inside:
            yield ".".join(inside[-1]), "This refers to itself, directly or through other keys."
            return
        self._count(node, len(inside))
        for key, child in _children(node).items():
            yield from self.visit(child, (*path, key), (*inside, path))
        if not isinstance(node, str):
            return
        if check_references(node, self.source) > MAX_PIECES:  # An override may not have been through YAML.
            raise too_many_references(self.source)
        text = _ENVIRONMENT.sub("", _ESCAPED.sub("", node))
        if "${" in _KEY.sub("", text):
            yield ".".join(path), f"Only ${{section.key}} and ${{oc.env:NAME}} can be resolved, not {node[:200]!r}."
            return
        for dots, dotted in _KEY.findall(text):
            self.references += 1
            target, found = self.root, KeyPath()
            for key in (*path[: -len(dots)], *split_key(dotted)) if dots else split_key(dotted):
                if isinstance(target, str) and "${" in target:
                    break  # The rest of the path lies in what this refers to.
                if key not in (children := self._children_of(target)):
                    yield (
                        ".".join(path),
                        f"${{{dots}{dotted}}} refers to nothing. {self._nearest(key, found, children)}",
                    )
                    return
                target, found = children[key], (*found, key)
            self.referred.add(found)
            yield from self.visit(target, found, (*inside, path))

    def _count(self, node: Any, depth: int) -> None:
        self.nodes += 1
        self.characters += len(node) if isinstance(node, str) else 0
        if depth > MAX_DEPTH:
            raise too_deep(self.source)
        if self.nodes > MAX_NODES or self.characters > MAX_BYTES or self.references > MAX_REFERENCES:
            raise too_many_references(self.source)

    def _children_of(self, node: Any) -> dict[str, Any]:
        if id(node) not in self._opened:
            self._opened[id(node)] = _children(node)
        return self._opened[id(node)]

    def _nearest(self, key: str, parent: KeyPath, siblings: dict[str, Any]) -> str:
        if not parent and key in self._children_of(self.root.get("variables")):
            return f"Did you mean `variables.{key}`?"
        self.hints += 1
        return did_you_mean(key, siblings) if self.hints <= _MAX_HINTS and len(siblings) <= _MAX_SIBLINGS else ""


def _children(node: Any) -> dict[str, Any]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ()
    return {str(key): child for key, child in items}
