"""Keeps the conditions of parked jobs true.

A parked job is tried only when it could start, but its cause can change before that, as when the
room that it lacked comes free and is reserved for another. So after a change the jobs are looked at
in turn, slowly enough to cost next to nothing, and one whose cause has changed is told so.
"""

import math
from collections import deque
from collections.abc import Hashable

from moorage.engine.causes import Assessed, Cause
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Job, Stage
from moorage.engine.view import View
from moorage.engine.waiting import Waiting

_LOOK_SECONDS = 2.0
_LOOKS_IN_A_ROW = 8
"""One alone finds the CPU's caches cold, and costs three times as much."""
_WRITE_SECONDS = 0.25
"""For each pod that has to be told."""
_LONGEST_PAUSE_SECONDS = 60.0
_PARKED = (Stage.PARKED, Stage.OVER_QUOTA)


class Retelling(EnginePart):
    def __init__(self, state: SharedState, view: View, waiting: Waiting, enabled: bool) -> None:
        super().__init__(state)
        self._view = view
        self._waiting = waiting
        self.enabled = enabled
        self._round: deque[Job] = deque()
        self._notices = 0
        self._not_before = 0.0

    def next_time(self) -> float:
        changed = self._backlog.resting and self._notices != self._backlog.notices
        return self._not_before if self.enabled and (self._round or changed) else math.inf

    def look(self) -> None:
        """At a few jobs, if it is time."""
        backlog, now = self._backlog, self._clock.now
        if self.next_time() > now:
            return
        if not self._round:  # its first look is after a pause, since changes come in bursts
            self._notices, self._not_before = backlog.notices, now + _LOOK_SECONDS
            self._round.extend(job for job in backlog.resting if job.stage in _PARKED)
            return
        looks = told = 0
        while self._round and looks < _LOOKS_IN_A_ROW and not told:
            if (job := self._round.popleft()).stage in _PARKED:
                looks, told = looks + 1, self._retell(job)
        pause = min(told * _WRITE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._not_before = now + looks * _LOOK_SECONDS + pause

    def _retell(self, job: Job) -> int:
        """How many pods will be told."""
        told = job.pending[0].cause if job.pending else None
        if not isinstance(told, Assessed) or job.urgent:
            return 0
        try:
            cause = self._view.present_causes()(job.pending[0])
        except Exception:  # the attempt will meet it too, and fail that job alone
            cause = None
        if cause is not None and _essence(cause) == _essence(told):
            return 0
        alike = self._backlog.alike.get(job.alike)
        if alike is not None and cause is not None and type(cause) is type(told):
            self._waiting.retell(alike, cause)
        else:  # it now waits for something else, so must be parked afresh
            self._backlog.activate(job)
        return len(job.pending) * (1 + (len(alike.followers.ranks) if alike else 0))


def _essence(cause: Cause) -> Hashable:
    return type(cause), cause.outlook, *cause.details
