"""Keep credentials out of what the checker prints, since people paste its report into bug trackers."""

import os
import re

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|AUTH|COOKIE|_PAT|_DSN)(_|$)", re.I)
_IN_TEXT = [
    (re.compile(r"(?<=://)[^/\s]+(?=@)"), "***"),
    (re.compile(r"(://[^\s?]+\?)[^\s'\"`]+"), r"\1***"),
    (re.compile(r"((?:key|token|secret|password)=|Bearer )[^\s'\"`$]{8,}", re.I), r"\1***"),
]


def redact(text: str, *, from_a_library: bool = False) -> str:
    """Replace secret variables' values by their names, and blank the passwords and signatures in URLs.

    Text from a library may hold anything, so there every variable's long value goes, unless it is a path.
    """
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        named = len(value) >= 6 and _SECRET_NAME.search(name)
        if named or (from_a_library and len(value) >= 12 and not value.startswith("/")):
            text = text.replace(value, f"${name}")
    for pattern, replacement in _IN_TEXT:
        text = pattern.sub(replacement, text)
    return text
