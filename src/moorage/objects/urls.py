"""URLs in messages."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")
_HARMLESS = re.compile(r"(?:\[[0-9A-Fa-f:]+\]|[^:=\s]*)(?::[0-9]{1,5})?(?:/[^:=]*)?")


def without_secrets(text: str) -> str:
    """What is surely no password in a URL, however malformed: no user, and no query."""
    text = text.strip()
    scheme = match[0] if (match := _SCHEME.match(text)) else ""
    login, at, rest = text.removeprefix(scheme).rpartition("@")
    place = rest.partition("?")[0]
    if "?" in login or "=" in login or not _HARMLESS.fullmatch(place):
        return f"{scheme}***"
    return f"{scheme}{'***@' if at else ''}{place}"[:300]
