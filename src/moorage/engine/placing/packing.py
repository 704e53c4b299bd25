"""Fitting a few pods of unequal sizes onto nodes by trying every way, in numbers alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_STEPS = 2000


class Item(NamedTuple):
    size: tuple[int, ...]
    rows: tuple[int, ...]
    """The nodes that would take it alone."""


def pack(items: Sequence[Item], free: Mapping[int, Sequence[int]]) -> list[int] | None:
    """A row for each item, or None if there is no way or none is found soon. Put large first."""
    room = dict(free)
    chosen: list[int] = []
    steps = 0

    def place(index: int, start: int) -> bool:
        nonlocal steps
        if index == len(items):
            return True
        item = items[index]
        for position in range(start, len(item.rows)):
            steps += 1
            if steps > _MAX_STEPS:
                return False
            row = item.rows[position]
            before = room[row]
            room[row] = [have - need for have, need in zip(before, item.size, strict=True)]
            chosen.append(row)
            # Equal items are interchangeable, so the next one need not look at earlier rows.
            twin = index + 1 < len(items) and items[index + 1] == item
            if min(room[row], default=0) >= 0 and place(index + 1, position if twin else 0):
                return True
            room[row] = before
            chosen.pop()
        return False

    return chosen if place(0, 0) else None
