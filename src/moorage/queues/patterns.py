"""Regular expressions from configuration, which were written for Go's engine."""

import re
import warnings

_MAX_LENGTH = 2000
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
_GO_ONLY = re.compile(rf"\\.|\[:({'|'.join(_POSIX_CLASSES)}):\]|\(\?<(?=\w)", re.DOTALL)


def _respell(match: re.Match[str]) -> str:
    if match[1]:
        return _POSIX_CLASSES[match[1]]
    return {r"\z": r"\Z", "(?<": "(?P<"}.get(match[0], match[0])


def compile_pattern(text: str) -> re.Pattern[str]:
    """Compile `text`, or raise ValueError."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a regular expression is limited to {_MAX_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(_GO_ONLY.sub(_respell, text), re.ASCII)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(f"{text[:80]!r} is not a regular expression: {error}") from None
