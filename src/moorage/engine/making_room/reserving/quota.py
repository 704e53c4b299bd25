"""Keeping quota for a gang as it comes free, so that smaller jobs cannot starve it."""

import math

import numpy as np

from moorage.engine.causes import NoRoom, OverQuota
from moorage.engine.making_room.reserving.lines import AS_IT_IS, NODE_CHANGES, Reserving
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.victims.rules import Outlasting
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state.reservations import Purpose, Reservation
from moorage.engine.state.running import ENDS, Reach
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import NEVER, Gang
from moorage.queues import Blocked


class ReserveQuota(Reserving):
    def find(self, assessment: Assessment) -> Room | None:
        job, cause, own = assessment.job, assessment.cause, self._own(assessment.job)
        blocked = cause.blocked if isinstance(cause, OverQuota) else None
        if isinstance(cause, NoRoom) or (blocked and not blocked.frees_by_itself):
            return None
        if own is None:
            return self._quota(assessment, blocked) if blocked and isinstance(job, Gang) else None
        if blocked and self._quota_free_at(assessment, blocked) is None:
            return None
        if own.node_version != self._ledger.node_version and not self._could_fit(assessment):
            return None
        assessment.wake.topics |= NODE_CHANGES
        return AS_IT_IS

    def _quota(self, assessment: Assessment, blocked: Blocked) -> Room | None:
        job, want = assessment.job, assessment.want
        who, line = Standing.of(job, want), blocked.account or blocked.queue.account
        if self._is_too_young(assessment):
            return None
        if (rivals := self._rivals(who, line)) is None:
            assessment.line = line
            return None
        until = self._quota_free_at(assessment, blocked)
        if until is None or not self._could_fit(assessment):
            return None
        assessment.wake.topics |= NODE_CHANGES
        new = Reservation(Purpose.QUOTA, who, until=until, line=line).with_quota_of(want.cheapest())
        return Room(When.LATER, reservations=[new], ousted=rivals)

    def _could_fit(self, assessment: Assessment) -> bool:
        hunt = self.hunt(assessment, Outlasting(assessment.job))
        if not hunt.possible:
            hunt.waits(assessment.wake, None)
        return hunt.possible

    def _quota_free_at(self, assessment: Assessment, blocked: Blocked) -> float | None:
        """As `Reservation.until`. None if services hold too much of it."""
        running = self._running
        going = running.reached(Reach(ending=True))
        going[[running.index[task] for task in assessment.job.staying_guests]] = True
        ending = np.flatnonzero(going & running.under(blocked.queue))
        used = blocked.used - blocked.queue.preempting.get(blocked.resource, 0)
        if blocked.kind != "queue":
            asks = [running.tasks[index].ask for index in ending]
            leaving = (task.ask for task in self._ledger.departing if task.ask)
            used = blocked.used - sum(
                ask.resources.get(blocked.resource, 0)
                for ask in leaving
                if blocked.account in ask.application.accounts
            )
            ending = ending[
                np.array([blocked.account in ask.application.accounts for ask in asks], bool)
            ]
        ending = ending[np.argsort(running.facts[ENDS, ending], kind="stable")]
        freed = np.cumsum(running.charges(blocked.resource, ending))
        owed = used + blocked.needed - blocked.limit
        if owed <= 0:
            return -math.inf
        if (last := int(np.searchsorted(freed, owed))) == len(freed):
            return None
        end = float(running.facts[ENDS, ending[last]])
        return end if end < NEVER else -math.inf
