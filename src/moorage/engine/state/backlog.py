"""The scheduling queue: which job goes next, and when one that failed goes again."""

import math
from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from operator import itemgetter
from typing import NamedTuple

from moorage.engine.causes import Cause
from moorage.engine.state.clock import Alarms
from moorage.engine.state.lacks import Lack, Lacks
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.reservations import Reservations
from moorage.engine.state.standing import Standing, displaces, outranks
from moorage.engine.state.tasks import Gang, Job, Stage, Task
from moorage.engine.state.topics import ANY, UNDECLARED
from moorage.framework.settings import Settings
from moorage.objects.resources import total_of
from moorage.queues import Blocked, Queue
from moorage.queues.ordering import first_in_turn, turn_among_peers
from moorage.queues.ranking import Rank, Ranking

# A user's plugin or an extender may depend on something that we cannot see.
_UNDECLARED_SECONDS = 300.0
# With nothing else to do, a few small jobs need not wait out their backoff.
_EARLY_JOBS = 16
_EARLY_MEMBERS = 16

Condition = Callable[[], bool]


@dataclass
class Wake:
    """When to try a job again: once a lack is supplied, on a topic, or at a time."""

    topics: set[Hashable] = field(default_factory=set)
    at: float = math.inf
    lacks: list[Lack] = field(default_factory=list)
    conditions: dict[Hashable, Condition] = field(default_factory=dict)

    def by(self, time: float) -> None:
        self.at = min(self.at, time)

    def add(self, other: "Wake") -> None:
        self.topics |= other.topics
        self.lacks += other.lacks
        self.by(other.at)
        for topic, condition in other.conditions.items():
            self.when(topic, condition)

    def when(self, topic: Hashable, condition: Condition) -> None:
        """On this topic, but only if the condition then holds."""
        other = self.conditions.get(topic)
        self.conditions[topic] = (lambda: other() or condition()) if other else condition


class Likeness(NamedTuple):
    """A longer time limit lets a job pass no more reservations or windows than a shorter one."""

    kind: Hashable
    limit: float


@dataclass
class Alike:
    """Jobs that can start no sooner than the first. Only that is tried, and the others follow it.

    They are of its kind, later in turn, and have its time limit or a longer one.
    """

    first: Job
    cause: Cause
    doubtful: bool
    followers: Ranking[Job] = field(default_factory=Ranking)
    """By turn. Each one's limit comes last in its rank."""
    mixed: bool = False
    """Whether one with a longer limit has followed."""


class Backlog:
    """The jobs that wait. Active ones are handed out in turn; the others rest until woken."""

    def __init__(
        self, ledger: Ledger, lacks: Lacks, reservations: Reservations, settings: Settings
    ) -> None:
        self.settings = settings
        self._ledger = ledger
        self._clock = ledger.clock
        self._lacks = lacks
        self._reservations = reservations
        self._serials = count(1)
        self._urgent: OrderedDict[Job, None] = OrderedDict()
        self._active: Ranking[Job] = Ranking()
        """Those that are in no queue of the tree."""
        self._supplied: dict[Job, dict[Hashable, Condition]] = {}
        """Active jobs that only lacks and conditions woke. Those ahead may take what woke them,
        so they go on listening, and are asked again when their turn comes."""
        self._alarms: Alarms[Job] = Alarms()
        self._early: OrderedDict[Job, None] = OrderedDict()
        self._listeners: dict[Hashable, dict[Job, Condition | None]] = {}
        self.alike: dict[Hashable, Alike] = {}
        self._limits: dict[Hashable, list[float]] = {}
        """For each kind in `alike`, its limits in order."""
        self.resting: dict[Job, None] = {}
        """The jobs that are parked, gated, backing off or following."""
        self.ungated: dict[Job, None] = {}
        """Gated jobs whose gate may have opened. The caller asks their plugins again."""
        self.notices = 0
        """Counts the calls of `notify`, so that a slow attempt can ask what it missed."""
        self._last_notice: dict[Hashable, int] = {}

    def next_serial(self) -> int:
        return next(self._serials)

    def next_time(self) -> float:
        return min(
            self._alarms.next_time(), self._lacks.next_time(), self._reservations.next_time()
        )

    # Turns

    def activate(self, job: Job, *, urgent: bool = False) -> None:
        if job.stage is not None:
            self._unlist(job)
        self._offer(job, urgent)

    def _offer(self, job: Job, urgent: bool = False) -> None:
        job.stage, serial = Stage.ACTIVE, next(self._serials)
        job.order = job.order or serial
        lead, tree = job.pending[0], self._ledger.tree
        if urgent or job.urgent:
            self._urgent[job] = None
        elif tree is not None and lead.ask is not None:
            job.offered = lead.ask
            if lead.gang is not None:
                own = (task.pod.requests for task in job.want.cheapest())
                lead.ask.job_requests = total_of([job.to_come, *own])
            tree.offer(lead.ask)
        else:
            self._active.put(job, (lead.sort_key, job.order, serial))

    def remove(self, job: Job) -> None:
        """The job no longer waits as it did, so it stands for no others, and is in no line."""
        if job.stage is not None:
            self._unlist(job)
        self._reservations.leave_line(job)
        self.decided(job)

    def _unlist(self, job: Job) -> None:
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
        self._supplied.pop(job, None)
        self._alarms.cancel(job)
        self._lacks.forget(job)
        job.stage, job.offered, job.topics = None, None, ()

    @property
    def ready(self) -> bool:
        tree, reservations = self._ledger.tree, self._reservations
        return bool(
            self._active.ranks
            or self._urgent
            or 0 < len(self._early) <= _EARLY_JOBS
            or self._lacks.due
            or self._ledger.changes.queues
            or reservations.ended
            or reservations.vacancies
            or (tree is not None and tree.ready)
        )

    def pop(self) -> Job | None:
        changes = self._ledger.changes
        while True:
            if changes.kept or changes.queues or self.resting or self._reservations.vacancies:
                if not self._lacks.catch_up():
                    return None  # so that the driver has a turn; we are still `ready`
                self._follow_changes()
            if (job := self._next()) is None:
                return None
            if job in self._supplied and not any(still() for still in self._supplied[job].values()):
                del self._supplied[job]
                job.stage, self.resting[job] = Stage.PARKED, None
                continue
            if self._reservations.by_job and (host := self._host_that_is_ready(job)):
                self.activate(job)
                self._unlist(host)
                return host
            if job in self._supplied or job.stage is Stage.OVER_QUOTA:
                self._unlist(job)
            job.stage = None
            return job

    def _host_that_is_ready(self, job: Job) -> Job | None:
        """A holder that may have all its room now, and would evict this job as soon as it came."""
        if not job.pending[0].interruptible or job in self._reservations.by_job:
            return None
        for host, own in self._reservations.by_job.items():
            ready = own.takes_back and host.stage is Stage.ACTIVE and not host.awaited
            if ready and not outranks(Standing.of(job, job.want), own.standing):
                return host
        return None

    def _next(self) -> Job | None:
        if self._urgent:
            return self._urgent.popitem(last=False)[0]
        if self._active.ranks:
            return self._active.pop()
        if self._ledger.tree is not None and (ask := self._ledger.tree.next()):
            task: Task = ask.owner
            job = task.gang if task.gang and task.gang.offered is ask else task
            job.offered = None
            return job
        if 0 < len(self._early) <= _EARLY_JOBS:
            for early in list(self._early):
                self.activate(early)
            return self._next()
        return None

    def _follow_changes(self) -> None:
        changes, reservations = self._ledger.changes, self._reservations
        for job in self._lacks.supplied():
            self._supply(job, Lack, partial(self._lacks.still_supplied, job))
        if changes.queues or reservations.ended:
            leaves, ended, reservations.ended, changes.queues = (
                changes.queues,
                reservations.ended,
                [],
                {},
            )
            if reservations.by_job and (tree := self._ledger.tree) and tree.usage.take_ended():
                self._wake_first_in_turn(tree.root)
            if self._listeners:
                queues = dict.fromkeys(queue for leaf in leaves for queue in leaf.lineage)
                for topic in (*queues, *((Reservations, job) for job in ended)):
                    self._tell(topic)
        if reservations.vacancies:
            for job in reservations.call_next():
                self.activate(job)

    def _wake_first_in_turn(self, root: Queue) -> None:
        """Past use changes turns with no event, so a job may now pass what it was kept behind."""
        holders = self._reservations.by_job
        leaders = chain((alike.first for alike in self.alike.values()), holders)
        asleep = (job for job in leaders if job.stage in _ASLEEP)
        asks = {ask: job for job in asleep if (ask := job.pending[0].ask) and not ask.hopeless}
        if asks:
            job = asks[first_in_turn(asks, root)[0]]
            who = Standing.of(job, job.want)
            if any(displaces(who, held.standing) for held in holders.values()):
                self.activate(job)

    def _supply(self, job: Job, topic: Hashable, still: Condition) -> None:
        if job.stage is Stage.PARKED:
            del self.resting[job]
            self._supplied[job] = {}
            self._offer(job)
        elif job.stage in (Stage.BACKOFF, Stage.OVER_QUOTA):
            self.activate(job)
        if job in self._supplied:
            self._supplied[job][topic] = still

    def tidy(self) -> None:
        """With nobody to read it, the log of changes must not grow."""
        self._lacks.tidy()
        if not self._listeners:
            self._ledger.changes.queues, self._reservations.ended = {}, []

    # Resting

    def park(
        self,
        job: Job,
        topics: Collection[Hashable],
        until: float = math.inf,
        stage: Stage = Stage.PARKED,
    ) -> None:
        if stage is Stage.CONSULTING:  # its decision is not over
            self._unlist(job)
        else:
            self.remove(job)
        self._rest(job, stage, dict.fromkeys(topics), until)

    def wait(self, job: Job, wake: Wake) -> None:
        """Park a job that has just been tried."""
        self._rest(job, Stage.PARKED, wake.conditions | dict.fromkeys(wake.topics), wake.at)
        if wake.lacks:
            self._lacks.watch(Standing.of(job, job.want), wake.lacks)

    def _rest(
        self, job: Job, stage: Stage, topics: Mapping[Hashable, Condition | None], until: float
    ) -> None:
        job.stage, job.topics = stage, tuple(topics)
        self.resting[job] = None
        for topic, condition in topics.items():
            self._listeners.setdefault(topic, {})[job] = condition
        if UNDECLARED in topics:
            until = min(until, self._clock.distant(self._clock.now + _UNDECLARED_SECONDS))
        self._alarms.set(job, until)

    def over_quota(self, job: Job, blocked: Blocked, wake: Wake) -> None:
        """The tree offers it again when it may pass; `wake` says when it might preempt."""
        ask, tree = job.pending[0].ask, self._ledger.tree
        assert tree is not None and ask is not None
        self.wait(job, wake)
        job.stage, job.offered = Stage.OVER_QUOTA, ask
        tree.block(ask, blocked)

    def failed(self, job: Job, *, error: bool = False) -> None:
        """Lengthen the job's backoff. Errors count apart, and a rejection resets their count."""
        job.errors = job.errors + 1 if error else 0
        job.failures += not error
        doublings = min((job.errors or job.failures) - 1, 31)
        seconds = self.settings.pod_initial_backoff_seconds * 2**doublings
        job.retry_at = self._clock.now + min(seconds, self.settings.pod_max_backoff_seconds)
        if error and not isinstance(job, Gang):  # or it could keep all others from their turn
            job.order = next(self._serials)

    def back_off(self, job: Job) -> None:
        """Try again when the backoff ends, whether or not anything has changed."""
        self.park(job, (), job.retry_at, Stage.BACKOFF)

    # Jobs that are alike

    def follow(self, job: Job, own: Likeness | None) -> Alike | None:
        """Park the job behind one that is alike, if such a one is ahead of it and has failed."""
        if own is None or job.alike is not None:
            return None
        key = self._ahead_of(own, turn := _turn(job))
        if key is None or self.alike[key].first.stage not in _ASLEEP:
            return None
        self._put_behind(job, key, turn, own.limit)
        return self.alike[key]

    def _ahead_of(self, own: Likeness, turn: Rank) -> Likeness | None:
        """Of those that it may follow, the one whose limit is nearest its own."""
        limits = self._limits.get(own.kind, ())
        for index in reversed(range(bisect_right(limits, own.limit))):
            if not turn < _turn(self.alike[key := Likeness(own.kind, limits[index])].first):
                return key
        return None

    def lead(self, key: Likeness, new: Alike) -> Alike | None:
        """The first of `new` has just failed and been parked. Returns what it replaces."""
        job = new.first
        if job.alike != key:
            self._leave_alike(job)
        old = self.alike.get(key)
        if old is not None and _turn(old.first) < _turn(job):
            self._leave_alike(job)
            return None  # the one ahead may pass a reservation that keeps this one out
        self._add_alike(key, new)
        if old is not None:
            new.followers, new.mixed = old.followers, old.mixed
            if old.first is not job:
                self._unlist(old.first)
                self._reservations.leave_line(old.first)
                self._reservations.decided(old.first)
                self._put_behind(old.first, key, _turn(old.first), key.limit)
        return old

    def _add_alike(self, key: Likeness, alike: Alike) -> None:
        if key not in self.alike:
            insort(self._limits.setdefault(key.kind, []), key.limit)
        self.alike[key], alike.first.alike = alike, key

    def _put_behind(self, job: Job, key: Likeness, turn: Rank, limit: float) -> None:
        alike = self.alike[key]
        alike.followers.put(job, (*turn, limit))
        alike.mixed = alike.mixed or limit != key.limit
        job.alike, job.stage, self.resting[job] = key, Stage.FOLLOWING, None

    def decided(self, job: Job, *, leads: bool = False) -> None:
        """Unless it `leads` still, the next that is alike gets its turn."""
        self._reservations.decided(job)
        if not leads and job.alike is not None:
            self._leave_alike(job)

    def _leave_alike(self, job: Job) -> None:
        key, job.alike = job.alike, None
        if not isinstance(key, Likeness):
            return
        alike = self.alike[key]
        if alike.first is not job:
            alike.followers.discard(job)
        elif alike.followers.ranks and not alike.mixed:
            alike.first = alike.followers.pop()
            self.activate(alike.first)
        else:
            del self.alike[key]
            self._limits[key.kind].remove(key.limit)
            if not self._limits[key.kind]:
                del self._limits[key.kind]
            self._regroup(key.kind, alike)

    def _regroup(self, kind: Hashable, left: Alike) -> None:
        """Its first has gone. Each follower that now has nobody ahead of it gets its turn."""
        for job, rank in sorted(left.followers.ranks.items(), key=itemgetter(1)):
            own, turn, job.alike = Likeness(kind, rank[-1]), rank[:-1], None
            if key := self._ahead_of(own, turn):
                self._put_behind(job, key, turn, own.limit)
                continue
            if own not in self.alike:
                self._add_alike(own, Alike(job, left.cause, left.doubtful))
            self.activate(job)

    # Waking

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
                self._tell(topic)

    def _tell(self, topic: Hashable) -> None:
        listeners = self._listeners.get(topic, {})
        for job, condition in [each for each in listeners.items() if not each[1] or each[1]()]:
            if condition is None:
                self._wake(job)
            else:
                self._supply(job, topic, condition)

    def wake(self, job: Job) -> None:
        """Something about the job itself has changed."""
        self._reservations.doubt(job)
        self._leave_alike(job)
        self._wake(job)

    def wake_overtaken(self, task: Task) -> None:
        """A pod has been placed and charged, perhaps in what is reserved for others."""
        for job in self._reservations.overtaken_by(task):
            self._reservations.doubt(job)
            if job.stage in _ASLEEP:
                self._wake(job)

    def _wake(self, job: Job) -> None:
        if job.stage is Stage.GATED:
            self.remove(job)
            self.ungated[job] = None
        elif job.retry_at <= self._clock.now or job.stage is Stage.ACTIVE:
            self.activate(job)
        elif job.stage is not Stage.BACKOFF:
            if job.stage in (Stage.PARKED, None):  # its lacks go on being watched
                self._rest(job, Stage.BACKOFF, dict.fromkeys(job.topics), job.retry_at)
            else:
                self.back_off(job)
            if not job.errors and len(job.pending) <= _EARLY_MEMBERS:
                self._early[job] = None

    def wake_all(self) -> None:
        jobs = [*self.resting, *self._supplied]
        for alike in self.alike.values():
            for job in (alike.first, *alike.followers.ranks):
                job.alike = None
        self.alike, self._limits = {}, {}
        for job in jobs:
            job.retry_at = job.retry_at if job.errors else 0.0
            self._wake(job)

    def wake_due(self) -> None:
        self._reservations.expire()
        for job in self._alarms.due(self._clock.now):
            job.retry_at = 0.0
            self._wake(job)


_ASLEEP = (Stage.PARKED, Stage.BACKOFF, Stage.OVER_QUOTA)


def _turn(job: Job) -> Rank:
    lead = job.pending[0]
    if lead.ask is None:
        return lead.sort_key, job.order, lead.serial
    return turn_among_peers(lead.ask)
