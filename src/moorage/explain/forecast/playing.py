"""Plays an engine forward, with no new arrivals. That uses the engine up."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.engine.in_memory import END_OF_TIME, InMemory
from moorage.engine.view import Job, Task
from moorage.explain.forecast.model import Basis
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodStatus

_SLICE = 256
# A job that a plugin fails or refuses is tried again for ever, and a pod can be evicted in a loop.
_MOST_IDLE_ALARMS = 1000
_MOST_RETURNS = 100


class End(NamedTuple):
    time: float
    basis: Basis | None


NO_END = End(math.inf, None)


@dataclass
class Start:
    time: float
    basis: Basis
    nodes: dict[str, None] = field(default_factory=dict)
    ends: list[End] = field(default_factory=list)


def last_of(ends: Collection[End]) -> End:
    """When a job ends, given when its pods do."""
    time = max(end.time for end in ends)
    guessed = any(end.basis == "past_runs" for end in ends)
    return NO_END if time == math.inf else End(time, "past_runs" if guessed else "limits")


class Future:
    """A pod ends at its limit, or else as its owner's past runs suggest, or else never.

    `on_eviction` stands in for the controllers, which otherwise replace each evicted pod.
    """

    def __init__(self, engine: Engine, on_eviction: Callable[[Pod], None] | None = None) -> None:
        engine.isolate()
        self._engine, self._view, self._cluster = engine, engine.view, InMemory(engine)
        self._on_eviction = on_eviction
        self.ends: dict[Task, End] = {}
        """Of the pods that are on nodes."""
        self.starts: dict[Job, Start] = {}
        """The first of each job."""
        self.expired: dict[Job, None] = {}
        """The jobs that reach their deadlines without having started."""
        self.evicted: dict[Job, float] = {}
        """When each job first loses all its running pods."""
        self.victims: dict[Job, dict[str, None]] = {}
        """The names of the jobs whose pods each job evicts for its first start."""
        self._basis: Basis = "limits"
        self._returning: set[str] = set()
        self._returns: dict[str, int] = {}
        self._serials = count(1)
        self._idle_alarms = 0
        self._edges = {time for window in self._view.windows.values() for time in window[:2]}
        self._cluster.expect_departures()
        for task in list(self._view.tasks.values()):
            if task.live:
                self._expect_end(task)
            elif (deadline := task.terms.deadline) and deadline > engine.now and not task.placed:
                self._cluster.exit_at(task.pod, deadline)

    def play(self, jobs: Collection[Job]) -> Iterator[None]:
        """Go on until these have started, or never will. The caller may stop at any yield."""
        waiting = list(jobs)
        self._engine.stop_explaining()
        while self._idle_alarms < _MOST_IDLE_ALARMS:
            yield from self.settle()
            while waiting and (waiting[-1] in self.starts or waiting[-1] in self.expired):
                waiting.pop()
            if not waiting or (time := self._cluster.next_time()) is None:
                return
            self._idle_alarms += time > self._cluster.last_exit and time not in self._edges
            self._engine.set_time(time)

    def settle(self) -> Iterator[None]:
        """Do all that can be done at the present time."""
        while True:
            for pod in self._cluster.due_exits():
                self._leave(pod)
            self.step(_SLICE)
            yield
            if not self._cluster.ready:
                return

    def step(self, decisions: int) -> None:
        for action in self._engine.step(decisions):
            self._cluster.carry_out(action)
            if type(action) is actions.Bind:
                self._started(action)
            elif type(action) is actions.Evict:
                self._evicted(action.pod, action.preemptor)

    def _expect_end(self, task: Task) -> End:
        end = End(*self._view.expected_end(task))
        if task.placeholder or not end.time < END_OF_TIME:
            end = NO_END
        else:
            self._cluster.exit_at(task.pod, end.time)
        self.ends[task] = end
        return end

    def _started(self, bind: actions.Bind) -> None:
        self._cluster.run_pod(bind)
        task, now = self._view.tasks[bind.pod.uid], self._engine.now
        end = self._expect_end(task)
        start = self.starts.setdefault(task.job, Start(now, self._basis))
        if start.time == now:
            start.nodes[bind.node] = None
            start.ends += [] if task.placeholder else [end]

    def _evicted(self, pod: Pod, preemptor: Pod | None) -> None:
        self.ends.pop(task := self._view.tasks[pod.uid], None)
        taker = self._view.tasks.get(preemptor.uid) if preemptor else None
        if taker and taker.job not in self.starts:
            self.victims.setdefault(taker.job, {})[task.job.gang_name or task.job.title] = None
        members = task.gang.members if task.gang else ()
        if task.job not in self.evicted and not any(each.live for each in members):
            self.evicted[task.job] = self._engine.now
        if self._on_eviction is not None:
            self._on_eviction(pod)
        elif pod.controller and self._returns.get(pod.key, 0) < _MOST_RETURNS:
            self._returning.add(pod.uid)

    def _leave(self, pod: Pod) -> None:
        if (task := self._view.tasks.get(pod.uid)) is None:
            return
        if self.ends.pop(task, NO_END).basis == "past_runs":
            self._basis = "past_runs"
        if not (task.placed or task.leaving or task.job in self.starts):
            self.expired[task.job] = None
        gang = task.gang
        if gang and task.live and any(each.placed is None for each in gang.members):
            # It then counts towards the minimum of the members that have still to run.
            self._engine.apply(replace(task.pod, status=PodStatus("Succeeded")))
        else:
            self._engine.delete(pod)
        if pod.uid in self._returning:
            self._replace(pod)

    def _replace(self, pod: Pod) -> None:
        self._returns[pod.key] = self._returns.get(pod.key, 0) + 1
        metadata = replace(
            pod.metadata,
            uid=f"replacement-{next(self._serials)}",
            creation_timestamp=datetime.fromtimestamp(self._engine.now, UTC),
            deletion_timestamp=None,
        )
        self._engine.apply(Pod(metadata, replace(pod.spec, node_name="")))
