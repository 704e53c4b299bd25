"""What the engine learns from pods that end, and what it therefore expects of others."""

import math
from collections import Counter
from collections.abc import Hashable
from itertools import islice
from statistics import fmean, median_high
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Gang, Task
from moorage.jobs.limits import own_limit
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.objects.resources import total_of
from moorage.objects.size import accelerators
from moorage.queues import Ask, QueueConfig, QueueTree
from moorage.queues.memory import Memory
from moorage.queues.run_times import RUNS_KEPT, JobKind, RunTimes, owner_of
from moorage.queues.shortest_first import size_of

_UNKNOWN_RUN_SECONDS = 1800.0


class ExpectedRun(NamedTuple):
    seconds: float
    """From its start to its end."""
    basis: Literal["limits", "past_runs"]


class Past:
    """Each run is learnt once, whether we saw it end or found it finished after a restart."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._run_times = RunTimes()
        self.learning = True
        """False in a forecast, whose ends are themselves guesses."""
        self._given = Memory()
        self._kinds: dict[Task, JobKind] = {}
        self._running: dict[JobKind, dict[Task, None]] = {}
        """The first pod of each job that we started under `shortest-first`."""
        self._counted: set[str] = set()
        """The UIDs of the finished pods that still exist."""
        self._found: list[tuple[float, Hashable, Task]] = []
        """Pods that ended unseen, and their jobs. They are listed in any order, so they wait."""
        self._sizes: WeakKeyDictionary[Gang, int] = WeakKeyDictionary()
        """How many members a gang had when the first of them ended."""

    @property
    def run_times(self) -> RunTimes:
        if self._found:
            self._learn_from_found()
        return self._run_times

    def memory(self) -> Memory:
        now, tree = self._ledger.now, self._ledger.tree
        return Memory(now, self.run_times.stored(), tree.usage.stored(now) if tree else ())

    @property
    def version(self) -> tuple[int, int]:
        """Changes when `memory` does, other than by the passing of time."""
        tree = self._ledger.tree
        return self.run_times.version, tree.usage.version if tree else 0

    def remember(self, memory: Memory) -> None:
        self._run_times, self._given = RunTimes(memory.run_times), memory
        self._found = [found for found in self._found if found[0] > memory.at]
        if self._ledger.tree is not None:
            self._ledger.tree.remember(memory, self._ledger.now)

    def set_tree(self, queues: QueueConfig | None) -> None:
        """Start an empty tree that knows the past, or go on without one."""
        tree = self._ledger.tree = QueueTree(queues, self._expected_work) if queues else None
        if tree is not None:
            tree.remember(self._given, self._ledger.now)

    def _expected_work(self, ask: Ask) -> float:
        task: Task = ask.owner
        pods = task.gang.pending if task.gang and task in task.gang.pending[:1] else (task,)
        size = size_of(total_of(member.pod.requests for member in pods))
        if (limit := own_limit(task.pod)) < math.inf or task.is_service:
            return size * limit
        kind = self._kind_of(task)
        runs: list[float] = [*self.run_times.longer_than(kind)]
        # Long runs report late, so those that still go on count too, as being half done.
        running = islice(self._running.get(kind, ()), RUNS_KEPT)
        runs += [2 * max(self._ledger.now - other.since, 0) for other in running if other.live]
        # The median would overlook the few long runs that are most of the work, and the mean
        # would be all theirs.
        seconds = fmean(map(math.sqrt, runs or [_UNKNOWN_RUN_SECONDS])) ** 2
        return size * min(seconds, task.limit)

    def expected_run(self, task: Task) -> ExpectedRun | None:
        """Its limit, or else the median of its owner's runs that lasted longer than it has."""
        if (limit := task.limit) < math.inf:
            return ExpectedRun(limit, "limits")
        seconds = self._usual_run(task)
        return None if seconds is None else ExpectedRun(seconds, "past_runs")

    def expected_end(self, task: Task) -> tuple[float, Literal["limits", "past_runs"] | None]:
        """Of a pod on a node. A limit that it has outlived, grace and all, says nothing more."""
        for end in (task.stops_at, task.stops_at + task.grace):
            if self._ledger.now <= end < math.inf:
                return end, "limits"
        seconds = self._usual_run(task)
        return (math.inf, None) if seconds is None else (task.since + seconds, "past_runs")

    def _usual_run(self, task: Task) -> float | None:
        ran = self._ledger.now - task.since if task.placed else 0.0
        runs = () if task.is_service else self.run_times.longer_than(self._kind_of(task), ran)
        return median_high(runs) if runs else None

    def started(self, lead: Task) -> None:
        if lead.ask and lead.ask.application.queue.properties.shortest_first:
            kind = self._kinds.setdefault(lead, self._kind_of(lead))
            self._running.setdefault(kind, {})[lead] = None

    def ended(self, task: Task, last: Pod) -> None:
        """Call while the task is still in its gang. `last` is the pod's last copy."""
        if (started_as := self._kinds.pop(task, None)) is not None:
            del self._running[started_as][task]
            if not self._running[started_as]:
                del self._running[started_as]
        if not self.learning:
            return
        if last.finished:
            self._counted.add(last.uid)
        evicted = task.leaving and not task.pod.terminating
        if task.profile is None or not task.bound or evicted or not _ran_its_course(task, last):
            return
        kind = self._kind_of(task)
        if (gang := task.gang) is not None:
            self._sizes[gang] = kind.pods
            if len(gang.members) == 1:
                del self._sizes[gang]
            others = (other for other in gang.members if other is not task and other.bound)
            if any(accelerators(other.pod.requests) == kind.accelerators for other in others):
                return  # a gang is one run, which its last member ends
        end = min(last.status.finished_at or math.inf, self._ledger.now)
        self.run_times.learn(kind, end - task.since)

    def found_finished(self, task: Task, job: Hashable) -> None:
        """`task` stands for a finished pod of ours that the ledger does not have."""
        pod = task.pod
        if pod.uid in self._counted:
            return
        self._counted.add(pod.uid)
        end = pod.status.finished_at or 0.0
        if end <= self._given.at or not pod.status.start_time:
            return
        if _ran_its_course(task, pod):
            self._found.append((end, job, task))
        if (tree := self._ledger.tree) is not None:
            namespace = self._ledger.cluster.get(Namespace, pod.namespace)
            tree.add_finished(pod, namespace, self._ledger.now)

    def deleted(self, pod: Pod) -> None:
        self._counted.discard(pod.uid)

    def _learn_from_found(self) -> None:
        found, self._found = sorted(self._found, key=lambda found: found[0]), []
        sizes = Counter(job for _, job, _ in found)
        runs = {(job, _kind(task.pod, sizes[job])): end - task.started for end, job, task in found}
        for (_, kind), seconds in runs.items():
            self._run_times.learn(kind, seconds)

    def _kind_of(self, task: Task) -> JobKind:
        if (gang := task.gang) is None:
            return _kind(task.pod, 1)
        members = len(gang.members) - sum(map(len, gang.slots.values()))
        return _kind(task.pod, self._sizes.get(gang, members))


def _ran_its_course(task: Task, last: Pod) -> bool:
    disruption = last.condition("DisruptionTarget")
    disrupted = disruption is not None and disruption.status == "True"
    return not (disrupted or task.is_service or is_placeholder(last))


def _kind(pod: Pod, pods: int) -> JobKind:
    return JobKind(pod.namespace, owner_of(pod), pods, accelerators(pod.requests))
