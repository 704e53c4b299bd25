"""What a check reports."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    """Moorage would not start, or would not place pods safely."""


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    message: str
    fix: str = ""
    """Empty only where all is well."""


def some_of(names: Collection[str], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(sorted(names)[:most]) + (f" and {more:,} more" if more > 0 else "")
