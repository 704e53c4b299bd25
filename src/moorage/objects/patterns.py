"""Regular expressions from configuration. They are RE2's, as in Go, and so never backtrack."""

from dataclasses import dataclass, field
from typing import Any

_MAX_LENGTH = 2000


@dataclass(frozen=True, slots=True)
class Pattern:
    text: str
    _compiled: Any = field(compare=False, repr=False)

    def search(self, name: str) -> bool:
        return self._compiled.search(name.encode(errors="replace")) is not None


def compile_pattern(text: str) -> Pattern:
    """Compile `text`, or raise ValueError."""
    import re2

    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a regular expression is limited to {_MAX_LENGTH} characters")
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    options.max_mem = 2**18  # which also bounds the time to compile it
    try:
        return Pattern(text, re2.compile(text.encode(), options))
    except re2.error as error:
        problem = error.args[0].decode(errors="replace")[:200]
        raise ValueError(f"{text[:80]!r} is not a regular expression: {problem}") from None
