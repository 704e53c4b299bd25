"""The scheduling queue: which job goes next, and when a failed one goes again."""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import count

from moorage.engine.state.clock import Alarms
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Gang, Job, Stage, Task
from moorage.engine.state.topics import ANY
from moorage.framework.settings import Settings
from moorage.queues import Blocked
from moorage.queues.ranking import Ranking

# In case a plugin depends on something that it cannot declare.
_SWEEP_SECONDS = 300.0
# With nothing else to do, a few small jobs need not wait out their backoff.
_EARLY_JOBS = 64
_EARLY_MEMBERS = 16


@dataclass
class Wake:
    """When to try a job again: on any of these topics, or at this time."""

    topics: set[Hashable] = field(default_factory=set)
    at: float = math.inf

    def by(self, time: float) -> None:
        self.at = min(self.at, time)


class Backlog:
    """The jobs that wait. Active ones are handed out in turn; the others rest until woken."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.settings = settings
        self._ledger = ledger
        self._clock = ledger.clock
        self._serials = count(1)
        self._urgent: OrderedDict[Job, None] = OrderedDict()
        self._active: Ranking[Job] = Ranking()
        """Those that are in no queue of the tree."""
        self._alarms: Alarms[Job] = Alarms()
        self.next_time = self._alarms.next_time
        self._early: OrderedDict[Job, None] = OrderedDict()
        self._listeners: dict[Hashable, dict[Job, None]] = {}
        self.resting: dict[Job, None] = {}
        """The jobs that are parked, gated or backing off."""
        self.ungated: dict[Job, None] = {}
        """Gated jobs whose gate may have opened. The caller asks their plugins again."""
        self.notices = 0
        """Counts the calls of `notify`, so that a slow attempt can ask what it missed."""
        self._last_notice: dict[Hashable, int] = {}

    def next_serial(self) -> int:
        return next(self._serials)

    def activate(self, job: Job, *, urgent: bool = False) -> None:
        if job.stage is not None:
            self.remove(job)
        job.stage, serial = Stage.ACTIVE, next(self._serials)
        job.order = job.order or serial
        lead, tree = job.pending[0], self._ledger.tree
        if urgent or job.urgent:
            self._urgent[job] = None
        elif tree is not None and lead.ask is not None:
            job.offered = lead.ask
            tree.offer(lead.ask)
        else:
            self._active.put(job, (lead.sort_key, job.order, serial))

    def remove(self, job: Job) -> None:
        if job.stage is None:
            return
        if job.offered is not None and self._ledger.tree is not None:
            self._ledger.tree.withdraw(job.offered)
        for topic in job.topics:
            listeners = self._listeners[topic]
            del listeners[job]
            if not listeners:
                del self._listeners[topic]
        for group in (self._urgent, self._early, self.resting):
            group.pop(job, None)
        self._active.discard(job)
        self._alarms.cancel(job)
        job.stage, job.offered, job.topics = None, None, ()

    @property
    def ready(self) -> bool:
        tree = self._ledger.tree
        return bool(
            self._active.ranks
            or self._urgent
            or 0 < len(self._early) <= _EARLY_JOBS
            or (tree is not None and tree.ready)
        )

    def pop(self) -> Job | None:
        job: Job
        if self._urgent:
            job = next(iter(self._urgent))
            self.remove(job)
            return job
        if self._active.ranks:
            job = self._active.pop()
            job.stage = None
            return job
        if self._ledger.tree is not None and (ask := self._ledger.tree.next()):
            task: Task = ask.owner
            job = task.gang if task.gang and task.gang.offered is ask else task
            if job.stage is Stage.OVER_QUOTA:
                self.resting.pop(job, None)
                self._alarms.cancel(job)
            job.stage, job.offered = None, None
            return job
        if 0 < len(self._early) <= _EARLY_JOBS:
            for job in list(self._early):
                self.activate(job)
            return self.pop()
        return None

    def over_quota(self, job: Job, blocked: Blocked, until: float = math.inf) -> None:
        """The tree offers it again when it may pass; we do, at `until`, so that it may preempt."""
        ask, tree = job.pending[0].ask, self._ledger.tree
        assert tree is not None and ask is not None
        if until < math.inf:
            self.park(job, (), until)
        job.stage, job.offered = Stage.OVER_QUOTA, ask
        tree.block(ask, blocked)

    def failed(self, job: Job, *, error: bool = False) -> None:
        """Lengthen the job's backoff. Errors count apart, and a rejection resets their count."""
        job.errors = job.errors + 1 if error else 0
        job.failures += not error
        doublings = min((job.errors or job.failures) - 1, 31)
        seconds = self.settings.pod_initial_backoff_seconds * 2**doublings
        job.retry_at = self._clock.now + min(seconds, self.settings.pod_max_backoff_seconds)
        if not isinstance(job, Gang):  # a gang keeps its seniority, or it would never lead
            job.order = next(self._serials)

    def park(
        self,
        job: Job,
        topics: Collection[Hashable],
        until: float = math.inf,
        stage: Stage = Stage.PARKED,
    ) -> None:
        self.remove(job)
        job.stage, job.topics = stage, tuple(topics)
        self.resting[job] = None
        for topic in topics:
            self._listeners.setdefault(topic, {})[job] = None
        self._alarms.set(job, min(until, self._clock.distant(self._clock.now + _SWEEP_SECONDS)))

    def back_off(self, job: Job) -> None:
        """Try again when the backoff ends, whether or not anything has changed."""
        self.park(job, (), job.retry_at, Stage.BACKOFF)

    def notified_since(self, notices: int, topics: Collection[Hashable]) -> bool:
        last = (self.notices if each is ANY else self._last_notice.get(each, 0) for each in topics)
        return max(last, default=-1) > notices

    def notify(self, *topics: Hashable) -> None:
        self.notices += 1
        for topic in topics:
            if type(topic) is not Gang:
                self._last_notice[topic] = self.notices
        if self._listeners:
            for topic in (*topics, ANY):
                for job in list(self._listeners.get(topic, ())):
                    self.wake(job)

    def wake(self, job: Job) -> None:
        if job.stage is Stage.GATED:
            self.remove(job)
            self.ungated[job] = None
        elif job.retry_at <= self._clock.now:
            self.activate(job)
        else:
            self.back_off(job)
            if not job.errors and len(job.pending) <= _EARLY_MEMBERS:
                self._early[job] = None

    def wake_all(self) -> None:
        for job in list(self.resting):
            self.wake(job)

    def wake_due(self) -> None:
        for job in self._alarms.due(self._clock.now):
            job.retry_at = 0.0
            self.wake(job)
