"""Parking a job that cannot start, and telling its pods why."""

from itertools import islice

from moorage.engine.binding.scale_ups import ScaleUps
from moorage.engine.causes import Cause, NoRoom, OverQuota
from moorage.engine.diagnosing.completing import Diagnoser
from moorage.engine.placing.assessment import Assessment
from moorage.engine.placing.likeness import likeness
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.backlog import Alike, Likeness
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Job, Want

# A new wording of the same reason is not worth a write for each pod of a long backlog.
_MAX_RETOLD = 256


class Waiting(EnginePart):
    def __init__(
        self, state: SharedState, placer: Placer, diagnoser: Diagnoser, scale_ups: ScaleUps
    ) -> None:
        super().__init__(state)
        self._placer = placer
        self._diagnoser = diagnoser
        self.scale_ups = scale_ups

    def behind_alike(self, job: Job, want: Want) -> bool:
        """Park the job untried, if one that is alike has failed and nothing has changed since."""
        if job.alike is not None or not self._backlog.alike:
            return False
        if (alike := self._backlog.follow(job, self._likeness(job, want))) is not None:
            self._outbox.count(
                "unschedulable", want.tasks if isinstance(alike.cause, NoRoom) else ()
            )
            self._tell(job, want, alike.cause, alike.doubtful)
        return alike is not None

    def for_victims(self, assessment: Assessment, just_evicted: bool) -> None:
        job, cause, departing = assessment.job, assessment.cause, self._ledger.departing
        if just_evicted:
            self._outbox.count("unschedulable", job.pending if isinstance(cause, NoRoom) else ())
            self._outbox.tell(job.pending, cause)
        self._backlog.failed(job)
        at_once = job.retry_at if assessment.held else self._clock.now
        stuck_at = min((departing[task] for task in job.awaited or ()), default=at_once)
        self._backlog.park(job, (topics.POD_LEFT, topics.NODE_ADDED, topics.NODE_REMOVED), stuck_at)

    def for_change(self, assessment: Assessment) -> None:
        job, want, wake = assessment.job, assessment.want, assessment.wake
        cause = assessment.cause
        told = self._diagnoser.complete(assessment) if self._outbox.explaining else cause
        backlog, doubtful = self._backlog, False
        if isinstance(cause, NoRoom) and (diagnosis := assessment.diagnosis):
            self._outbox.count("unschedulable", want.tasks)
            self._ledger.set_hopeless(want.tasks, assessment.hopeless)
            doubtful = not (len(diagnosis.feasible) or diagnosis.evictable().any())
        self._tell(job, want, told, doubtful)
        if isinstance(cause, OverQuota):
            backlog.over_quota(job, cause.blocked, wake)
        else:
            backlog.failed(job)
            backlog.wait(job, wake)
        if assessment.line is not None:
            self._reservations.refuse(job, assessment.line)
        # The tree itself wakes those over other bounds one at a time, and they hunt no victims.
        leads = not isinstance(cause, OverQuota) or cause.blocked.frees_by_itself
        key = self._likeness(job, want) if leads else None
        backlog.decided(job, leads=key is not None)
        if key is not None:
            self._lead(key, Alike(job, told, doubtful))

    def _likeness(self, job: Job, want: Want) -> Likeness | None:
        return likeness(job, want, self._placer, self._reservations)

    def retell(self, alike: Alike, cause: Cause) -> None:
        """Give these parked jobs a new cause of the same kind."""
        old, alike.cause = alike.cause, cause
        self._tell(alike.first, alike.first.want, cause, alike.doubtful)
        self._tell_followers(alike, old)

    def _lead(self, key: Likeness, new: Alike) -> None:
        if (old := self._backlog.lead(key, new)) is not None:
            self._tell_followers(new, old.cause)

    def _tell_followers(self, alike: Alike, old: Cause) -> None:
        if not (alike.followers.ranks and self._outbox.explaining):
            return
        if type(old) is not type(alike.cause) or _own(old).gist != _own(alike.cause).gist:
            most = _MAX_RETOLD if old.reason == alike.cause.reason else None
            for job in list(islice(alike.followers.ranks, most)):
                self._tell(job, job.want, alike.cause, alike.doubtful)

    def _tell(self, job: Job, want: Want, cause: Cause, doubtful: bool) -> None:
        if isinstance(cause, NoRoom):
            self.scale_ups.ask(job, want, cause.of_gang(job.gang_name), doubtful)
        else:
            self._outbox.tell(want.tasks, cause)


def _own(cause: Cause) -> Cause:
    return cause.of_gang(cause.gang and "any") if isinstance(cause, NoRoom) else cause
