"""A node's window: between two times it is down, or kept for one queue."""

import math
import re
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec

from moorage.objects.errors import printable
from moorage.objects.node import Node

FROM, UNTIL, FOR = (f"moorage.dev/reserved-{word}" for word in ("from", "until", "for"))

_ZONED = Annotated[datetime, msgspec.Meta(tz=True)]
_QUEUE_PATH = re.compile(r"[\w:#/@-]{1,64}(\.[\w:#/@-]{1,64}){0,64}", re.ASCII)


class Window(NamedTuple):
    start: float = -math.inf
    end: float = math.inf
    queue: str = ""
    """With none, the node is down."""
    problem: str = ""
    """Why it cannot be read. It then has no bounds."""


def window_of(node: Node) -> Window | None:
    said = node.annotations
    if FROM not in said and UNTIL not in said and not said.get(FOR):
        return None
    try:
        start, end = _time(said, FROM, -math.inf), _time(said, UNTIL, math.inf)
        if end <= start:
            raise ValueError(f"{UNTIL}: {said[UNTIL]} is not after {FROM}")
        return Window(start, end, _queue(said.get(FOR, "").strip()))
    except ValueError as error:
        return Window(problem=f"annotation {error}")


def _time(said: dict[str, str], key: str, otherwise: float) -> float:
    if key not in said:
        return otherwise
    try:
        return msgspec.convert(said[key].strip(), _ZONED).timestamp()
    except (msgspec.ValidationError, OverflowError):
        like = "2026-01-05T09:00:00Z"
        raise ValueError(f"{key}: {printable(said[key])} is not a time like {like}") from None


def _queue(text: str) -> str:
    if text and not _QUEUE_PATH.fullmatch(text):
        raise ValueError(f"{FOR}: {printable(text)} is not one queue, like root.research")
    path = text.lower()
    return path if path.partition(".")[0] in ("", "root") else f"root.{path}"
