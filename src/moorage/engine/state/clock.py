"""The time as the driver last gave it, and alarms on it."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

from moorage.queues.ranking import Ranking

T = TypeVar("T")


class Clock:
    """A plan's clock runs only through short waits: backoff, delays and the exits of victims."""

    def __init__(self, planning: bool) -> None:
        self.now = 0.0
        self._planning = planning

    def distant(self, time: float) -> float:
        """A time that ends a long wait, such as a timeout. A plan never gets there."""
        return math.inf if self._planning else time


class Alarms(Generic[T]):
    """At most one time for each item. Equal times ring in the order in which they were set."""

    def __init__(self) -> None:
        self._times: Ranking[T] = Ranking()
        self._serials = count()
        self.cancel = self._times.discard

    def __contains__(self, item: T) -> bool:
        return item in self._times.ranks

    def set(self, item: T, time: float) -> None:
        """An alarm that is set already is only ever brought forward."""
        if time < self._times.ranks.get(item, (math.inf,))[0]:
            self._times.put(item, (time, next(self._serials)))

    def next_time(self) -> float:
        times = self._times
        return float(times.ranks[times.first()][0]) if times.ranks else math.inf

    def due(self, now: float) -> Iterator[T]:
        while self._times.ranks and self.next_time() <= now:
            item = self._times.first()
            self._times.discard(item)
            yield item
