"""Who gets a reservation.

Only the first few jobs in turn do, or a long backlog would hold all idle room. The others stand in
a line, and are called when a place is free.
"""

import math
from collections.abc import Hashable

from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.reservations import OUTLASTING, Reservation, places_in
from moorage.engine.state.standing import Standing, displaces
from moorage.engine.state.tasks import Gang, Job

# A job that is younger holds nothing idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
NODE_CHANGES = frozenset((topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"))
AS_IT_IS = Room(When.LATER)


class Reserving(Strategy):
    def _own(self, job: Job) -> Reservation | None:
        own = self._reservations.by_job.get(job)
        return own if own and own.purpose in OUTLASTING else None

    def _due(self, job: Job) -> float:
        due = waiting_since(job) + RESERVE_AFTER_SECONDS
        return due if isinstance(job, Gang) else self._clock.distant(due)

    def _is_too_young(self, assessment: Assessment) -> bool:
        if (due := self._due(assessment.job)) > self._clock.now:
            assessment.wake.by(due)
        return due > self._clock.now

    def _rivals(self, who: Standing, line: Hashable) -> list[Reservation] | None:
        """The others that have places, those that it displaces last. None if it may have none."""
        holders = self._reservations.in_line(line)
        others = [each for each in holders if each.job is not who.job]
        others.sort(key=lambda each: (displaces(who, each.standing), each.serial))
        if len(others) < len(holders) or (others and displaces(who, others[-1].standing)):
            return others
        return (
            others
            if len(others) < places_in(line) and self._reservations.is_next(who.job, line)
            else None
        )


def waiting_since(job: Job) -> float:
    return min(min(task.pod.created or math.inf, task.seen_at) for task in job.pending)
