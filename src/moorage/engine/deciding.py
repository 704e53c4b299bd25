"""The path of one job: ask the quota, place it, make room for it, or say why it waits."""

from dataclasses import replace

from moorage.engine.binding.attempts import Attempts
from moorage.engine.binding.scale_ups import ScaleUps
from moorage.engine.causes import Cause, NoQueue, NoRoom, OverQuota
from moorage.engine.gangs.phases import Gangs
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.state import topics
from moorage.engine.state.shared import SharedState
from moorage.engine.state.tasks import Gang, Job, Stage, Task
from moorage.framework.step import PluginError
from moorage.objects.kinds import Namespace
from moorage.queues.metadata import conflicts_in


class Decider:
    """Decides the job whose turn it is. Each decision ends with the job started or parked."""

    def __init__(
        self,
        state: SharedState,
        assessor: Assessor,
        making_room: MakingRoom,
        attempts: Attempts,
        gangs: Gangs,
        scale_ups: ScaleUps,
    ) -> None:
        self._clock, self._ledger, self._holds, self._backlog, self._outbox = state
        self._assessor = assessor
        self._making_room = making_room
        self._attempts = attempts
        self._gangs = gangs
        self._scale_ups = scale_ups

    def decide(self, job: Job) -> None:
        try:
            self._decide(job)
        except PluginError as error:  # one job, or one plugin, must not stop the cluster
            self._attempts.errored(job, job.pending, str(error))
        except Exception as error:
            self._attempts.errored(job, job.pending, self._outbox.defect(job.pending[0].pod, error))

    def _decide(self, job: Job) -> None:
        if not self._begin(job):
            return
        assessment = self._assess(job)
        if isinstance(job, Gang) and isinstance(assessment.cause, NoRoom | None):
            self._gangs.admitted(job, placed=assessment.cause is None)
        if assessment.cause is None:
            self._attempts.start(job, assessment.placed)
            return
        room = self._find_room(assessment)
        if room is None:
            self._holds.drop(job)
            self._wait(assessment, assessment.cause)
            return
        self._making_room.take(job, room)
        if room.when is When.NOW:
            self._attempts.start(job, list(room.places))
        elif room.when is When.AFTER_EVICTIONS:
            self._wait_for_victims(job, assessment.cause, just_evicted=bool(room.places))
        else:
            self._wait(assessment, assessment.cause)

    def _begin(self, job: Job) -> bool:
        """Count the attempt. False if the job is in no queue, or gets a placeholder's room."""
        self._scale_ups.tried(job)
        for task in job.pending:
            task.attempts += 1
        if isinstance(job, Task) and job.barred is not None:
            self._outbox.tell([job], job.barred)
            if isinstance(job.barred, NoQueue):
                self._backlog.park(job, (topics.QUEUES, Namespace), stage=Stage.GATED)
            return False
        self._holds.show_to(job.pending)
        if not isinstance(job, Task):
            return True
        if job.attempts == 1 and job.ask is not None:
            for conflict in conflicts_in(job.pod):
                self._outbox.warn(job.pod, "Scheduling", conflict)
        return job.gang is None or job.hold is not None or not self._gangs.placeholders.swap(job)

    def _assess(self, job: Job) -> Assessment:
        return self._assessor.assess(job, job.want, keep=True)

    def _find_room(self, assessment: Assessment) -> Room | None:
        if isinstance(assessment.cause, NoRoom | OverQuota):
            for strategy in self._making_room.strategies:
                if room := strategy.find(assessment):
                    return room
        return None

    def _wait_for_victims(self, job: Job, cause: Cause, just_evicted: bool) -> None:
        if just_evicted:
            self._outbox.count("unschedulable", job.pending if isinstance(cause, NoRoom) else ())
            self._outbox.tell(job.pending, cause)
        departing = self._ledger.departing
        stuck_at = min((departing[task] for task in job.awaited or ()), default=self._clock.now)
        self._backlog.failed(job)
        self._backlog.park(job, (topics.POD_LEFT, topics.NODE_ADDED, topics.NODE_REMOVED), stuck_at)

    def _wait(self, assessment: Assessment, cause: Cause) -> None:
        job, want, wake = assessment.job, assessment.want, assessment.wake
        if isinstance(cause, OverQuota):
            self._outbox.tell(want.tasks, cause)
            self._backlog.over_quota(job, cause.blocked, wake.at)
            return
        if isinstance(cause, NoRoom) and (diagnosis := assessment.diagnosis):
            self._outbox.count("unschedulable", want.tasks)
            cause = cause if want.tasks[0].gang else replace(cause, notes=assessment.notes)
            doubtful = not (len(diagnosis.feasible) or diagnosis.evictable().any())
            self._scale_ups.ask(job, want, cause, doubtful)
        else:
            self._ledger.set_hopeless(want.tasks, True)
            self._outbox.tell(want.tasks, cause)
        self._backlog.failed(job)
        self._backlog.park(job, wake.topics, wake.at)
