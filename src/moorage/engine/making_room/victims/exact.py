"""Choosing the very cheapest victims on a few nodes.

It goes node by node, trying each number of pods there with each least set of victims. Of the ways
that leave the same pods to place, and that no later node could tell apart, it keeps the cheapest.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice, product
from operator import or_
from typing import NamedTuple

import numpy as np

from moorage.engine.making_room.victims.losses import Pick, Toll
from moorage.engine.making_room.victims.site import Choice, Site, plus, slots
from moorage.engine.placing.demand import Kind

Counts = tuple[int, ...]
_MAX_MIXES = 256


class _Way(NamedTuple):
    price: int
    toll: Toll
    missing: Counts
    picks: tuple[Pick, ...] = ()
    placed: tuple[tuple[int, Counts], ...] = ()


def exactly(
    site: Site,
    rows: Sequence[int],
    counts: Mapping[Kind, int],
    toll: Toll,
    bound: int | None,
    width: int,
) -> list[Choice]:
    """The ways of placing so many pods that cost less than `bound`, the cheapest first.

    It keeps only the `width` best at each node, so it is exact where there are no more than that.
    """
    kinds, wanted, losses = list(counts), tuple(counts.values()), site.losses
    options = [list(_options(site, row, kinds, wanted, toll.dead, width)) for row in rows]
    # From each node on: how many pods of each kind could still go, and whose fate still matters.
    capacity, matters = [(0,) * len(kinds)], [0]
    for row, own in zip(rows[::-1], options[::-1], strict=True):
        most = [max((mix[n] for mix, _ in own), default=0) for n in range(len(kinds))]
        capacity.insert(0, tuple(a + b for a, b in zip(capacity[0], most, strict=True)))
        kin = (losses.kin(pick[0]) for pick, _ in site.picks(row))
        matters.insert(0, reduce(or_, kin, matters[0]))
    ways, done = [_Way(losses.price(toll), toll, wanted)], list[_Way]()
    for number, row in enumerate(rows):
        best: dict[Hashable, _Way] = {}
        for way, (mix, cover) in product(ways, options[number]):
            missing = tuple(max(a - b, 0) for a, b in zip(way.missing, mix, strict=True))
            if any(a > b for a, b in zip(missing, capacity[number + 1], strict=True)):
                continue
            if cover and missing == way.missing:
                continue
            added = (
                losses.add(way.toll, [t for pick in cover for t in pick]) if cover else (way.toll,)
            )
            if added is None:
                continue
            if (price := losses.price(added[0])) >= (math.inf if bound is None else bound):
                continue
            new = _Way(price, added[0], missing, way.picks + cover, (*way.placed, (row, mix)))
            if not any(missing):
                done.append(new)
                bound = bound if losses.unpaid(new.toll) else new.price
                continue
            key = missing, new.toll.dead & matters[number + 1], frozenset(new.toll.tallies.items())
            if key not in best or new.price < best[key].price:
                best[key] = new
        ways = _kept(list(best.values()), width)
    done.sort(key=lambda way: way.price)
    return [Choice(way.toll, [*way.picks], _rows(way, counts)) for way in done[:width]]


def _kept(ways: list[_Way], width: int) -> list[_Way]:
    """The cheapest few for each number of pods still missing."""
    ranks: dict[Counts, int] = {}
    ranked = []
    for way in sorted(ways, key=lambda way: way.price):
        ranks[way.missing] = ranks.get(way.missing, 0) + 1
        ranked.append((ranks[way.missing], way))
    ranked.sort(key=lambda each: each[0])
    return [way for _, way in ranked[: max(width, len(ranks))]]


def _options(
    site: Site, row: int, kinds: Sequence[Kind], wanted: Counts, dead: int, limit: int
) -> Iterator[tuple[Counts, tuple[Pick, ...]]]:
    """Each mix of pods that the node could take, with each least set of victims for it."""
    free = site.free[:, row].tolist()
    most = reduce(plus, (vector for _, vector in site.picks(row)), free)
    limits = [
        min(slots(most, kind.vector.tolist()), count) if kind.nodes()[row] else 0
        for kind, count in zip(kinds, wanted, strict=True)
    ]
    vectors, mixes = (
        np.array([kind.vector for kind in kinds]),
        dict[tuple[Pick, ...], list[Counts]](),
    )
    for mix in islice(product(*(range(n, -1, -1) for n in limits)), _MAX_MIXES):
        needs = (mix @ vectors).tolist()
        if all(not need or need <= have for need, have in zip(needs, most, strict=True)):
            deficit = [need - have if need else 0 for need, have in zip(needs, free, strict=True)]
            for cover in site.covers(row, deficit, dead, limit):
                larger = mixes.setdefault(tuple(cover), [])
                if not any(all(a >= b for a, b in zip(each, mix, strict=True)) for each in larger):
                    larger.append(mix)
    mixes.setdefault((), [(0,) * len(kinds)])
    return ((mix, cover) for cover, own in mixes.items() for mix in own)


def _rows(way: _Way, counts: Mapping[Kind, int]) -> dict[Kind, list[int]]:
    return {
        kind: [row for row, mix in way.placed for _ in range(mix[number])][:count]
        for number, (kind, count) in enumerate(counts.items())
    }
