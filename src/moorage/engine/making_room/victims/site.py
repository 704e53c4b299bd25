"""One domain in plain numbers: which victims make how many slots on each node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.engine.making_room.victims.losses import Losses, Pick, Toll
from moorage.engine.placing.demand import Demand, Kind
from moorage.engine.state import running as pods
from moorage.engine.state.lacks import MOST_SLOTS
from moorage.engine.state.running import Running
from moorage.engine.state.tasks import Task

Vector = Sequence[float]
_STEPS_PER_COVER = 12


class Choice(NamedTuple):
    """Victims, and where the job's pods go once they have."""

    toll: Toll
    picks: list[Pick]
    rows: Mapping[Kind, list[int]]


class Site:
    """`candidates` is over `Running`, and `free` is the room with none of them gone."""

    def __init__(
        self,
        running: Running,
        names: Sequence[str],
        demand: Demand,
        losses: Losses,
        candidates: Mask,
        free: Floats,
    ) -> None:
        self._running, self._names, self._candidates = running, names, candidates
        self.demand, self.losses, self.free = demand, losses, free
        self._picks: dict[int, list[tuple[Pick, Vector]]] = {}
        self._spots: dict[Task, tuple[int, Vector]] = {}

    def spot(self, task: Task) -> tuple[int, Vector]:
        """Its row, and what it frees there."""
        if task not in self._spots:
            requests, row = task.pod.requests, int(self._running.rows[self._running.index[task]])
            self._spots[task] = row, [requests.get(n, n == "pods") for n in self.demand.names]
        return self._spots[task]

    def unit(self, pick: Pick) -> tuple[int]:
        """Equal for picks that take the same pods with them."""
        return (int(self._running.numbers[pods.UNIT, self._running.index[pick[0]]]),)

    def freed(self, tasks: Iterable[Task]) -> dict[int, Vector]:
        """By row."""
        found: dict[int, Vector] = {}
        for row, vector in map(self.spot, tasks):
            if row >= 0:
                found[row] = plus(found[row], vector) if row in found else vector
        return found

    def picks(self, row: int) -> list[tuple[Pick, Vector]]:
        """What can be taken from a node, the cheapest first, with what each frees there."""
        if row not in self._picks:
            running, units = self._running, dict[int, list[Task]]()
            for index in running.on(self._names[row]):
                if self._candidates[index]:
                    unit = int(running.numbers[pods.UNIT, index])
                    units.setdefault(unit, []).append(running.tasks[index])
            picks = sorted(map(tuple, units.values()), key=self.losses.alone)
            self._picks[row] = [(pick, self.freed(pick)[row]) for pick in picks]
        return self._picks[row]

    def covers(self, row: int, deficit: Vector, dead: int, limit: int) -> list[list[Pick]]:
        """Sets of picks that free this much, with none to spare. Cheap ones come first."""
        short = [number for number, amount in enumerate(deficit) if amount > 0]
        if not short:
            return [[]]
        bit = self.losses.bit
        picks = [
            (pick, [vector[number] for number in short])
            for pick, vector in self.picks(row)
            if not dead & bit(pick[0]) and any(vector[number] for number in short)
        ]
        rest = [[0.0] * len(short)]
        for _, vector in reversed(picks):
            rest.append(plus(rest[-1], vector))
        rest.reverse()
        found: list[list[Pick]] = []
        twins = [self.losses.twin(pick) if limit > 1 else pick for pick, _ in picks]
        steps = 0

        def extend(start: int, chosen: list[int], left: Vector) -> None:
            nonlocal steps
            tried = set()
            for number in range(start, len(picks)):
                if any(have < need for have, need in zip(rest[number], left, strict=True)):
                    return
                if twins[number] in tried:
                    continue
                tried.add(twins[number])
                steps += 1
                now = [need - have for need, have in zip(left, picks[number][1], strict=True)]
                if max(now) > 0:
                    if len(found) < limit and (steps < limit * _STEPS_PER_COVER or not found):
                        extend(number + 1, [*chosen, number], now)  # noqa: F821
                    continue
                kept = [*chosen, number]
                for each in reversed(chosen):
                    if max(without := plus(now, picks[each][1])) <= 0:
                        now = without
                        kept.remove(each)
                if (cover := [picks[each][0] for each in kept]) not in found:
                    found.append(cover)

        extend(0, [], [deficit[number] for number in short])
        del extend  # it refers to itself, and collecting thousands of those holds up the loop
        return found


def plus(one: Vector, other: Vector) -> list[float]:
    return [first + second for first, second in zip(one, other, strict=True)]


def slots(room: Vector, needs: Vector) -> int:
    fitting = (int(have // need) for have, need in zip(room, needs, strict=True) if need)
    return max(min(fitting, default=MOST_SLOTS), 0)


def spread(kind: Kind, count: int, room: Floats, nodes: Mask) -> list[int] | None:
    """A row for each pod, on the nodes with fewest slots first. It takes their room."""
    room_for = np.minimum(kind.slots(room) * nodes, count).astype(np.int64)
    if room_for.sum() < count:
        return None
    rows = np.flatnonzero(room_for)
    rows = rows[np.argsort(room_for[rows], kind="stable")][:count]
    chosen = np.repeat(rows, room_for[rows])[:count]
    room -= np.outer(kind.vector, np.bincount(chosen, minlength=room.shape[1]))
    return list(chosen.tolist())
