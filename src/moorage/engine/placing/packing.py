"""Fitting a few pods of unequal sizes onto nodes by trying every way, in numbers alone."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.engine.placing.demand import Kind

MAX_PACKED = 32
_MAX_STEPS = 4000


class _Item(NamedTuple):
    size: tuple[float, ...]
    rows: tuple[int, ...]
    """The nodes that would take it alone."""


def pack(
    counts: Mapping[Kind, int], free: Floats, within: Mask | None
) -> dict[Kind, list[int]] | None:
    """A row for each pod, or None if there is no way or none is found soon. Put large first."""
    total, items = sum(counts.values()), list[_Item]()
    for kind, count in counts.items():
        slots = kind.slots(free) if within is None else kind.slots(free) * within
        if slots.sum() < count:
            return None
        # With a node for every member, more choices add nothing.
        rows = np.flatnonzero(slots)[:total]
        items += count * [_Item(tuple(kind.vector.tolist()), tuple(rows.tolist()))]
    used = {row for item in items for row in item.rows}
    chosen = _search(items, {row: free[:, row].clip(0).tolist() for row in used})
    if chosen is None:
        return None
    found = iter(chosen)
    return {kind: list(islice(found, count)) for kind, count in counts.items()}


def _search(items: Sequence[_Item], free: Mapping[int, Sequence[float]]) -> list[int] | None:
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
