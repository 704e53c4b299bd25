"""Keeps the conditions of parked jobs true.

A parked job is tried only when it could start, but its cause can change before that, as when the
room that it lacked comes free and is reserved for another. So after a change the jobs are looked at
in turn, slowly enough to cost next to nothing, and one whose cause has changed is tried again.
"""

import math
from collections import deque
from collections.abc import Hashable

from moorage.engine.causes import Assessed, Cause
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Job, Stage
from moorage.engine.view import View

_LOOK_SECONDS = 0.5
_WRITE_SECONDS = 0.25
"""For each pod that has to be told."""
_LONGEST_PAUSE_SECONDS = 60.0
_PARKED = (Stage.PARKED, Stage.OVER_QUOTA)


class Retelling(EnginePart):
    def __init__(self, state: SharedState, view: View, enabled: bool) -> None:
        super().__init__(state)
        self._view = view
        self.enabled = enabled
        self._round: deque[Job] = deque()
        self._notices = 0
        self._not_before = 0.0

    def next_time(self) -> float:
        changed = self._backlog.resting and self._notices != self._backlog.notices
        return self._not_before if self.enabled and (self._round or changed) else math.inf

    def look(self) -> None:
        """At one job, if it is time."""
        backlog, now = self._backlog, self._clock.now
        if self.next_time() > now:
            return
        self._not_before = now + _LOOK_SECONDS
        if not self._round:  # its first look is after a pause, since changes come in bursts
            self._notices = backlog.notices
            self._round.extend(job for job in backlog.resting if job.stage in _PARKED)
            return
        job = self._round.popleft()
        while self._round and job.stage not in _PARKED:
            job = self._round.popleft()
        told = job.pending[0].cause if job.stage in _PARKED and job.pending else None
        if not isinstance(told, Assessed) or job.urgent:
            return
        try:
            changed = _essence(self._view.present_causes()(job.pending[0])) != _essence(told)
        except Exception:  # the attempt will meet it too, and fail that job alone
            changed = True
        if changed:
            alike = backlog.alike.get(job.alike)
            pods = len(job.pending) * (1 + (len(alike.followers.ranks) if alike else 0))
            self._not_before += min(pods * _WRITE_SECONDS, _LONGEST_PAUSE_SECONDS)
            backlog.activate(job)


def _essence(cause: Cause) -> Hashable:
    return type(cause), cause.outlook, *cause.details
