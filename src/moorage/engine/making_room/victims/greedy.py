"""Choosing victims at any size: always the cheapest slot next, then giving back the needless."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.engine.making_room.victims.losses import Losses, Pick, Toll
from moorage.engine.making_room.victims.site import Choice, Site, plus, slots, spread
from moorage.engine.making_room.victims.survey import Ground
from moorage.engine.placing.demand import Kind
from moorage.engine.placing.packing import MAX_PACKED, pack
from moorage.engine.state.tasks import Task

# How many sets of victims are priced on a node, and how many more nodes than slots are missing.
_THOROUGH, _QUICK = (6, 12), (1, 1)
_MAX_BATCHES = 8


class _Step(NamedTuple):
    price: int
    """For each unit gained."""
    picks: Sequence[Pick]
    toll: Toll
    victims: list[Task]
    gain: int


class _Offers:
    """Sources of victims, by the price of their next step. Prices are checked as they come up."""

    def __init__(self, step: Callable[[int], _Step | None]) -> None:
        self._step = step
        self._heap: list[tuple[int, int]] = []

    def add(self, sources: Iterable[int]) -> None:
        for source in sources:
            if step := self._step(source):
                heappush(self._heap, (step.price, source))

    def best(self) -> _Step | None:
        while self._heap:
            price, source = heappop(self._heap)
            if step := self._step(source):
                heappush(self._heap, (step.price, source))
                if step.price <= price or self._heap[0][1] == source:
                    return step
        return None


def greedily(site: Site, ground: Ground, counts: Mapping[Kind, int], toll: Toll) -> Choice | None:
    """`toll` has the victims so far, whose room is in `site.free`."""
    kinds = list(counts)
    for order in (kinds, kinds[::-1])[: len(kinds)]:
        filler, rows = _Filler(site, ground, toll), {}
        for kind in order:
            found = filler.clear(kind, counts[kind]) and spread(
                kind, counts[kind], filler.room, ground.nodes
            )
            if not found:
                break
            rows[kind] = found
        else:
            return Choice(filler.toll, filler.picks, rows)
    return None


class _Filler:
    def __init__(self, site: Site, ground: Ground, toll: Toll) -> None:
        self._site, self._ground = site, ground
        self._covers, self._spare_nodes = _THOROUGH if site.losses.evicts else _QUICK
        self.toll, self.picks, self.room = toll, list[Pick](), site.free.copy()

    def clear(self, kind: Kind, count: int) -> bool:
        """Take victims until there are slots for so many pods."""
        self._needs, self._nodes = kind.vector.tolist(), kind.nodes() & self._ground.nodes
        self._missing = count - int((kind.slots(self.room) * self._nodes).sum())
        self._known: dict[object, _Step | None] = {}
        rows = (row for row in self._ground.rows if self._nodes[row])
        offers, batches = _Offers(self._next_slot), self._batches(rows)
        while self._missing > 0:
            if (step := offers.best()) is None:
                if not (batch := next(batches, None)):
                    return False
                offers.add(batch)
                continue
            self.toll, self._missing, self._known = step.toll, self._missing - step.gain, {}
            self.picks += step.picks
            freed = self._site.freed(step.victims)
            for row, vector in freed.items():
                self.room[:, row] += vector
            if len(freed) > 1 and self._missing > 0:  # the next slot may be cheaper there now
                offers.add(row for row in freed if self._nodes[row])
        return True

    def _batches(self, rows: Iterator[int]) -> Iterator[list[int]]:
        for tries in range(_MAX_BATCHES):
            yield list(
                islice(rows, self._missing + self._missing // 8 + (self._spare_nodes << tries))
            )

    def _next_slot(self, row: int) -> _Step | None:
        if row not in self._known:
            room = self.room[:, row].tolist()
            more = slots(room, self._needs) + 1
            deficit = [
                more * n - have if n else 0 for n, have in zip(self._needs, room, strict=True)
            ]
            steps = map(self._priced, self._site.covers(row, deficit, self.toll.dead, self._covers))
            self._known[row] = min(filter(None, steps), key=lambda each: each.price, default=None)
        return self._known[row]

    def _priced(self, cover: list[Pick]) -> _Step | None:
        site = self._site
        # Each node of a wide gang would otherwise count all the others again.
        key = site.unit(cover[0]) if len(cover) == 1 else None
        if key in self._known:
            return self._known[key]
        step = None
        if added := site.losses.add(self.toll, [task for pick in cover for task in pick]):
            gain = 0
            for row, vector in site.freed(added[1]).items():
                if self._nodes[row]:
                    room = self.room[:, row].tolist()
                    gain += slots(plus(room, vector), self._needs) - slots(room, self._needs)
            price = (added[0].cost - self.toll.cost) // min(max(gain, 1), self._missing)
            step = _Step(price, cover, *added, gain)
        if key is not None:
            self._known[key] = step
        return step


def paid(losses: Losses, choice: Choice, payers: Sequence[Task]) -> Choice | None:
    """With further victims, until the debts are paid."""
    toll, picks = choice.toll, list(choice.picks)

    def owed(some: Toll) -> int:
        return sum(-(-amount * 2**20 // debt.amount) for debt, amount in losses.unpaid(some))

    def step(number: int) -> _Step | None:
        added = losses.add(toll, pick := (payers[number],))
        if added is None or not (gain := owed(toll) - owed(added[0])):
            return None
        return _Step((added[0].cost - toll.cost) * 2**20 // gain, [pick], *added, gain)

    offers = _Offers(step)
    offers.add(range(len(payers)) if owed(toll) else ())
    while owed(toll):
        if (best := offers.best()) is None:
            return None
        toll = best.toll
        picks += best.picks
    return Choice(toll, picks, choice.rows)


def trimmed(site: Site, nodes: Mask, choice: Choice, before: Toll) -> Choice:
    """Without the victims that it can do without, even if its pods must go elsewhere for that."""
    losses, rows = site.losses, choice.rows
    counts = {kind: len(own) for kind, own in rows.items()}
    room = site.free.copy()
    for row, vector in site.freed(losses.victims(choice.toll.dead & ~before.dead)).items():
        room[:, row] += vector
    totals = {kind: int((kind.slots(room) * nodes).sum()) for kind in counts}
    usable = {kind: (kind.nodes() & nodes, kind.vector.tolist()) for kind in counts}

    def can_return(tasks: list[Task]) -> bool:
        nonlocal rows, totals
        taken = site.freed(task for task in tasks if not before.dead & losses.bit(task))
        old = {row: room[:, row].tolist() for row in taken}
        new = {row: plus(old[row], [-each for each in taken[row]]) for row in taken}
        left = Counter(totals)
        for kind, (mask, needs) in usable.items():
            left[kind] -= sum(slots(old[r], needs) - slots(new[r], needs) for r in taken if mask[r])
            if left[kind] < counts[kind]:
                return False
        _set(room, new)
        if len(counts) > 1 and not _holds(rows, room):
            if (others := arranged(counts, room, nodes)) is None:
                _set(room, old)
                return False
            rows = others
        totals = dict(left)
        return True

    picks = losses.give_back(choice.picks, choice.toll, can_return)
    added = losses.add(before, [task for pick in picks for task in pick])
    if len(counts) == 1:
        rows = arranged(counts, room, nodes) or rows
    return Choice(added[0], picks, rows) if added and not losses.unpaid(added[0]) else choice


def _set(room: Floats, rows: Mapping[int, Sequence[float]]) -> None:
    for row, vector in rows.items():
        room[:, row] = vector


def _holds(rows: Mapping[Kind, list[int]], room: Floats) -> bool:
    used = sum(
        np.outer(k.vector, np.bincount(own, minlength=room.shape[1])) for k, own in rows.items()
    )
    return bool(((used == 0) | (used <= room)).all())


def arranged(
    counts: Mapping[Kind, int], room: Floats, nodes: Mask
) -> Mapping[Kind, list[int]] | None:
    """Rows for all the pods in this much room, if that is easily found."""
    kinds = list(counts)
    for order in (kinds, kinds[::-1])[: len(kinds)]:
        left = room.copy()
        rows = {kind: own for kind in order if (own := spread(kind, counts[kind], left, nodes))}
        if len(rows) == len(kinds):
            return rows
    return pack(counts, room, nodes) if kinds[1:] and sum(counts.values()) <= MAX_PACKED else None
