"""Laying one setting over the others, as `key=value` on the command line does."""

from collections.abc import Mapping, Sequence
from typing import Any

from composer_ext.core.validation import settings_error
from composer_ext.errors import ComposerExtError

NAMED_SECTIONS = ("algorithms", "callbacks", "loggers")


def by_name(section: Any, key: str) -> dict[str, Any]:
    """A section written as a name, a mapping, or a list of either, as one mapping from name to keywords."""
    named: dict[str, Any] = {}
    for entry in section if isinstance(section, list) else [] if section is None else [section]:
        if not isinstance(entry, str | Mapping):
            raise settings_error([(key, f"Expected a name, or a mapping from a name to its keywords, got {entry!r}.")])
        for name, keywords in ({entry: None} if isinstance(entry, str) else entry).items():
            if name in named:
                raise settings_error([(f"{key}.{name}", "This is listed twice. Keep one of the two.")])
            named[str(name)] = {} if keywords is None or keywords is True else keywords
    return named


def merged(base: Any, over: Any) -> Any:
    """Mappings merge key by key; any other value replaces what was there."""
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merged(base.get(key), value) for key, value in over.items()}}


def with_value(node: Any, keys: Sequence[str], value: Any, above: str = "") -> Any:
    """A copy of `node` with `value` merged in at the path `keys`."""
    if not keys:
        return merged(node, value)
    key, rest, here = keys[0], keys[1:], f"{above}.{keys[0]}".lstrip(".")
    if isinstance(node, list):
        if key not in map(str, range(len(node))):
            fix = f"Use an index from 0, or give the whole list: {above}=[...]"
            raise ComposerExtError(f"Can't set {here}.", f"{above} is a list of {len(node)}.", fix, id="override-path")
        return [with_value(item, rest, value, here) if str(index) == key else item for index, item in enumerate(node)]
    if isinstance(node, str) and "${" in node:
        raise ComposerExtError(
            f"Can't set {here}.", f"{above} is a reference, {node}.", "Set what it refers to.", id="override-path"
        )
    mapping = node if isinstance(node, Mapping) else {}
    return {**mapping, key: with_value(mapping.get(key), rest, value, here)}
