"""How long work says what it is doing."""

from collections.abc import Callable

Progress = Callable[[str], None]
"""Called often, with one line. Whoever shows it decides when and how."""


def silent(line: str) -> None:
    pass
