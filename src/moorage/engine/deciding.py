"""The path of one job: ask the quota, place it, make room for it, or say why it waits."""

from collections.abc import Sequence

from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import NoQueue
from moorage.engine.gangs.phases import Gangs
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, Job, Stage, Task, Want
from moorage.engine.waiting import Waiting
from moorage.framework.step import PluginError
from moorage.objects.kinds import Namespace
from moorage.queues.metadata import conflicts_in


class Decider(EnginePart):
    """Decides the job whose turn it is. Each decision ends with the job started or parked."""

    def __init__(
        self,
        state: SharedState,
        placer: Placer,
        assessor: Assessor,
        making_room: MakingRoom,
        attempts: Attempts,
        gangs: Gangs,
        waiting: Waiting,
    ) -> None:
        super().__init__(state)
        self._placer = placer
        self._assessor = assessor
        self._making_room = making_room
        self._attempts = attempts
        self._gangs = gangs
        self._waiting = waiting

    def decide(self, job: Job) -> None:
        try:
            self._decide(job)
            if type(job) is Gang and job.pending and job.pending[0].attempts == 1:
                self._gangs.report(job)  # why it waits
        except PluginError as error:  # one job, or one plugin, must not stop the cluster
            self._attempts.errored(job, job.pending, str(error))
        except Exception as error:
            self._attempts.errored(job, job.pending, self._outbox.defect(job.pending[0].pod, error))

    def _decide(self, job: Job) -> None:
        want = job.want
        if not self._begin(job, want) or self._waiting.behind_alike(job, want):
            return
        draws = self._placer.ties.draws
        assessment = self._assess(job, want)
        if not isinstance(assessment, Assessment):
            self._backlog.decided(job)
            if type(job) is Gang:
                self._gangs.placed(job)
            self._attempts.start(job, assessment)
            return
        room = self._find_room(assessment)
        if room is None:
            if job in self._reservations.by_job and want.tasks[0].interruptible:
                assessment.wake.by(self._clock.now)  # with none of its own, it may use others'
            self._making_room.give_up(job)
        else:
            self._making_room.take(job, room)
        if room is not None and room.when is When.AFTER_EVICTIONS:
            self._waiting.for_victims(assessment, just_evicted=bool(room.places))
        else:
            self._waiting.for_change(assessment)
            self._placer.ties.draws = draws  # so that being woken in vain changes nothing

    def _begin(self, job: Job, want: Want) -> bool:
        """Count the attempt. False if the job is in no queue, or gets a placeholder's room."""
        self._waiting.scale_ups.tried(job)
        self._reservations.leave_line(job)
        for task in want.tasks:
            task.attempts += 1
        if isinstance(job, Task) and job.barred is not None:
            self._outbox.tell([job], job.barred)
            if isinstance(job.barred, NoQueue):
                self._backlog.park(job, (topics.QUEUES, Namespace), stage=Stage.GATED)
            return False
        if self._ledger.tree is not None:
            self._state.devices.count(want.tasks)
        self._holds.show_to(want.tasks)
        self._reservations.show_to(job, want)
        if not isinstance(job, Task):
            return True
        if job.attempts == 1 and job.ask is not None:
            for conflict in conflicts_in(job.pod):
                self._outbox.warn(job.pod, "Scheduling", conflict)
        return job.gang is None or job.hold is not None or not self._gangs.placeholders.swap(job)

    def _assess(self, job: Job, want: Want) -> Sequence[Task] | Assessment:
        return self._assessor.assess(job, want, keep=True)

    def _find_room(self, assessment: Assessment) -> Room | None:
        return self._making_room.find(assessment)
