"""The queues that are over their maximums, and when each is due to lose pods for it."""

import math
from collections.abc import Callable, Iterable

from moorage.queues.config import Partition
from moorage.queues.model import Queue
from moorage.queues.preemption import Excess, divide_excess, excess_of
from moorage.queues.ranking import Ranking

_MIN_DELAY = 1.0


class Overdue:
    def __init__(self, partition: Partition) -> None:
        self._enabled = partition.preemption and partition.quota_preemption
        self._queues: Ranking[Queue] = Ranking()

    def review(self, queues: Iterable[Queue], now: float) -> None:
        for queue in queues:
            delay = queue.properties.quota_preemption_delay
            if self._enabled and delay and queue.spec and queue.parent and excess_of(queue):
                if queue.over_since is None:
                    queue.over_since = now
                due = queue.over_since + max(delay, _MIN_DELAY)
                self._queues.put(queue, (due, -len(queue.lineage), queue.serial))
            else:
                queue.over_since = None
                self._queues.discard(queue)

    def next_time(self) -> float:
        ranks = self._queues.ranks
        return float(ranks[self._queues.first()][0]) if ranks else math.inf

    def take_due(self, now: float, again: Callable[[float], float]) -> list[Excess]:
        """What is due to be freed.

        A queue that stays over its maximum is due again a delay after the time `again(now)`, or
        after one of its pods has come or gone.
        """
        due = []
        while self._queues.ranks and self.next_time() <= now:
            due += divide_excess(queue := self._queues.first())
            queue.over_since = None
            self._queues.discard(queue)
            if (later := again(now)) < math.inf:
                self.review([queue], later)
        return due
