"""Amounts of memory, as people write them."""

import re
from decimal import Decimal

from composer_ext.errors import ComposerExtError

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(text: object) -> int:
    """Bytes in `70GiB`, `70 GB` or `1.5tib`."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*([a-z]*)", str(text).strip().lower())
    if match and match[2] in _UNITS and (size := int(Decimal(match[1]) * _UNITS[match[2]])) > 0:
        return size
    cause = "It has no unit." if match and not match[2] else "A size is a positive number and a unit."
    raise ComposerExtError(f"`{text}` is not a size.", cause, "Write it like 70GiB, 70GB or 512MiB.", id="size-invalid")


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.1f} MiB"
