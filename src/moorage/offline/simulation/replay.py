"""Submitting jobs to an engine, and recording where and when they ran."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from random import Random

from moorage.engine import actions
from moorage.engine.causes import NO_QUEUE, SCHEDULER_ERROR
from moorage.engine.engine import Engine
from moorage.engine.in_memory import END_OF_TIME
from moorage.explain.forecast.forking import on_a_copy
from moorage.explain.forecast.playing import Future
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.offline.driver import Driver
from moorage.offline.progress import Progress
from moorage.offline.simulation.manifests import node_of, objects_of
from moorage.offline.simulation.trace import MAX_PODS, Machine, TraceJob
from moorage.plugins.gpu_packing.cards import read_cards
from moorage.plugins.gpu_packing.plugin import CARDS_ANNOTATION

_EPOCH = 1_700_000_000.0
_MAX_RESTARTS = 100
_QUIET_SECONDS = 3600.0


@dataclass(eq=False)
class Attempt:
    """One submission of a job. An evicted job is submitted again, and starts from nothing."""

    job: TraceJob
    pods: list[Pod]
    restarts: int = 0
    places: dict[int, tuple[str, list[int]]] = field(default_factory=dict)
    """The node and cards of each member that was bound."""
    start: float | None = None
    end: float = math.inf
    evicted: bool = False

    @property
    def finished(self) -> bool:
        return self.start is not None and not self.evicted


def inflated(jobs: Sequence[TraceJob], gpu_milli: float, random: Random) -> list[TraceJob]:
    """The jobs shuffled, then cut short or followed by random copies, to ask for this much GPU."""
    total = sum(job.gpu_milli for job in jobs)
    if not total or not gpu_milli:
        raise InputError("--inflate goes by GPUs, so both nodes and pods must have some")
    if gpu_milli / total * sum(len(job.members) for job in jobs) > MAX_PODS:
        raise InputError(f"--inflate would make more pods than the limit of {MAX_PODS:,}")
    chosen = random.sample(jobs, len(jobs))
    while total > gpu_milli:
        total -= chosen.pop().gpu_milli
    if len(chosen) == len(jobs):
        while (total := total + (job := random.choice(jobs)).gpu_milli) <= gpu_milli:
            chosen.append(job)
    return chosen


def _reachable(time: float) -> float:
    if time >= END_OF_TIME:
        raise InputError("the trace would run for over 7,000 years; are its times in seconds?")
    return time


class Replay:
    def __init__(self, engine: Engine, machines: Sequence[Machine], progress: Progress) -> None:
        self._engine = engine
        self._driver = Driver(engine, self._observe)
        self._progress = progress
        self._timed = False
        self._serials = count()
        self._members: dict[str, tuple[Attempt, int]] = {}
        self.attempts: list[Attempt] = []
        """For each job, in order of arrival, its last."""
        self.evicted: list[Attempt] = []
        self.expected_starts: dict[TraceJob, float] = {}
        """What was forecast when each job arrived, on the clock of `Attempt.start`."""
        self.problems: Counter[str] = Counter()
        """Errors of plugins, and refusals by queues, with the number of pods that met each."""
        engine.set_time(_EPOCH)
        for machine in machines:
            engine.apply(node_of(machine))

    async def fill(self, jobs: Sequence[TraceJob]) -> None:
        """Offer each job once. It is placed for good, or dropped."""
        for job in jobs:
            attempt = self._submit(job)
            self.attempts.append(attempt)
            await self._driver.run(self._engine.now)
            for pod in attempt.pods:
                del self._members[pod.uid]
                if attempt.start is None:
                    self._engine.delete(pod)
            self._progress(f"offered {len(self.attempts):,} of {len(jobs):,} jobs")
        self._raise_defects()

    async def run(self, jobs: Sequence[TraceJob], speed: float, forecast_every: int = 0) -> None:
        """Submit each job when it arrives, and go on until no more can start.

        With `forecast_every`, one in so many gets its entry in `expected_starts`.
        """
        self._timed = True
        jobs = sorted(jobs, key=lambda job: job.arrival)
        forecast = set(jobs[::forecast_every] if forecast_every else ())
        self._driver.on_slice = lambda: self._progress(
            f"{len(self.attempts):,} of {len(jobs):,} jobs after {self._now:,.0f} virtual s"
        )
        for arrival, arriving in groupby(jobs, lambda job: job.arrival):
            await self._driver.run(_reachable(_EPOCH + (arrival - jobs[0].arrival) / speed))
            self.attempts += (new := [self._submit(job) for job in arriving])
            if asked := [attempt for attempt in new if attempt.job in forecast]:
                await self._forecast(asked)
        # A job that can never start would be looked at again for ever, so stop soon after the last.
        last_arrival = self._engine.now
        while self._engine.now < (
            end := max(self._driver.last_exit, last_arrival) + _QUIET_SECONDS
        ):
            await self._driver.run(end)
        latest = {attempt.job: attempt for attempt, _ in self._members.values()}
        self.attempts = [latest[job] for job in jobs]
        self._raise_defects()

    async def _forecast(self, attempts: Sequence[Attempt]) -> None:
        """The forecast sees the engine alone, and so no duration and no later arrival."""
        await self._driver.run(self._engine.now)
        tasks = self._engine.view.tasks
        waiting = {each.job: tasks[each.pods[0].uid].job for each in attempts if each.start is None}
        self.expected_starts |= {each.job: self._now for each in attempts if each.start is not None}

        def starts() -> bytes:
            future = Future(self._engine, self._submit_again)
            for _ in future.play(waiting.values()):
                pass
            self._raise_defects()
            found = map(future.starts.get, waiting.values())
            return json.dumps([start and start.time - _EPOCH for start in found]).encode()

        if waiting:
            times = zip(waiting, json.loads(await on_a_copy(starts)), strict=True)
            self.expected_starts |= {job: time for job, time in times if time is not None}

    @property
    def _now(self) -> float:
        return self._engine.now - _EPOCH

    def _submit(self, job: TraceJob, restarts: int = 0) -> Attempt:
        # Without time there is no coming back, so nobody outranks anybody.
        priority = job.priority if self._timed else 0
        group, pods = objects_of(job, next(self._serials), self._engine.now, priority)
        attempt = Attempt(job, pods, restarts)
        if group is not None:
            self._engine.apply(group)
        for index, pod in enumerate(pods):
            self._members[pod.uid] = attempt, index
            self._engine.apply(pod)
        self._engine.arrivals_ended()
        return attempt

    def _observe(self, action: actions.Action) -> None:
        if isinstance(action, actions.Bind):
            self._bound(action)
        elif isinstance(action, actions.Evict):
            self._evicted(self._members[action.pod.uid][0])
        elif isinstance(action, actions.FailPod) or (
            isinstance(action, actions.SetCondition)
            and action.reason in (SCHEDULER_ERROR, NO_QUEUE)
        ):
            self.problems[action.message] += 1
        elif isinstance(action, actions.Record) and action.type == "Warning":
            self.problems[action.note] += 1

    def _bound(self, bind: actions.Bind) -> None:
        attempt, index = self._members[bind.pod.uid]
        pod, demand = bind.pod, attempt.job.members[index].shape.demand
        cards = read_cards(pod.annotations.get(CARDS_ANNOTATION), demand)
        attempt.places[index] = bind.node, cards
        if self._timed and not attempt.evicted:
            self._driver.run_pod(bind)
        if len(attempt.places) == len(attempt.pods):
            attempt.start = self._now
            if self._timed and not attempt.evicted:
                self._end(attempt, attempt.job.run_time)

    def _evicted(self, attempt: Attempt) -> None:
        if attempt.evicted or attempt.end <= self._now:
            return
        self.evicted.append(attempt)
        self._end(attempt, 0)
        self._submit_again(attempt.pods[0])

    def _submit_again(self, pod: Pod) -> None:
        """Once for the whole job, whichever of its pods is evicted first."""
        attempt = self._members[pod.uid][0]
        first, attempt.evicted = not attempt.evicted, True
        if first and attempt.restarts < _MAX_RESTARTS:
            self._submit(attempt.job, attempt.restarts + 1)

    def _end(self, attempt: Attempt, after: float) -> None:
        attempt.end = _reachable(self._engine.now + after) - _EPOCH
        for pod in attempt.pods:
            self._driver.exit_at(pod, self._engine.now + after)

    def _raise_defects(self) -> None:
        for defect in self._engine.take_defects():
            raise defect
