"""From an engine to the waiting line, with its expected starts."""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from moorage.engine.causes import Cause
from moorage.engine.engine import Engine
from moorage.engine.in_memory import END_OF_TIME
from moorage.engine.view import Job, Task, View
from moorage.explain.forecast.model import Forecast, NodeWindow, RunningJob, WaitingJob
from moorage.explain.forecast.playing import NO_END, Future, last_of
from moorage.explain.held import each_held
from moorage.explain.selecting import requests_of
from moorage.explain.summary import Summary
from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.objects.resources import total_of
from moorage.objects.size import accelerators
from moorage.objects.windows import Window

log = logging.getLogger("moorage")

MOST_RUNNING = 10_000
STARTS_NOW = "it can start now"


class Forecasting:
    """Uses the engine up. Go through `steps`, or as many as there is time for; then `result`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, view = engine, engine.view
        future = self._future = Future(engine)
        ours = (t for t in future.ends if t.profile and not (t.is_service or t.placeholder))
        running = _by_job(ours)
        largest = heapq.nlargest(MOST_RUNNING, running.items(), key=lambda each: _size(each[1]))
        listed = [_running(*each, future) for each in largest]
        self._listed = [job for job, _ in largest]
        self._found = Forecast(_time(engine.now), [], listed, len(running), _windows(view), [])
        future.step(0)  # a dump's engine, or a standby's, has yet to weigh its queues
        pending = _by_job(t for t in view.tasks.values() if view.waits(t) and not t.placeholder)
        self.waiting = {job: pending[job] for job in view.in_turn(pending)}
        self._finished = False

    def steps(self) -> Iterator[int]:
        """Gives the number of jobs that have started so far."""
        future = self._future
        for _ in future.settle():
            yield len(future.starts)
        self._describe()
        for _ in future.play(self.waiting):
            yield len(future.starts)
        self._finished = True

    def result(self) -> Forecast:
        found, engine = self._found, self._engine
        if not found.jobs:
            self._describe()
        for job, entry in zip(self.waiting, found.jobs, strict=True):
            if start := self._future.starts.get(job):
                end = last_of(start.ends or [NO_END])
                entry.expected_start, entry.basis = _time(start.time), start.basis
                entry.expected_end, entry.end_basis = _time_if_any(end.time), end.basis
                entry.nodes = list(start.nodes)
                if (lost := self._future.evicted.get(job, -1)) >= start.time:
                    entry.expected_eviction = _time(lost)
            entry.evicts = list(self._future.victims.get(job, ()))
            if entry.evicts and entry.cause is None:
                entry.reason = f"it starts now, by evicting {_some(entry.evicts)}"
        line = [*found.jobs, *_held_by_kueue(engine.view, self.waiting)]
        line.sort(key=lambda each: each.cause is not None and each.cause.outlook == "never")
        for position, entry in enumerate(line, 1):
            entry.position = position
        evicted = {job: _time(time) for job, time in self._future.evicted.items()}
        for job, running in zip(self._listed, found.running, strict=True):
            running.expected_eviction = evicted.get(job)
        if expired := [job.gang_name or job.title for job in self._future.expired]:
            found.warnings.append(
                f"{_some(expired)}: the Job's deadline comes before its start, "
                "since that counts the wait too; put the deadline on its pod template"
            )
        if not self._finished:
            found.warnings.append(
                f"the forecast was cut short at {_time(engine.now):%Y-%m-%dT%H:%M:%SZ}; "
                "jobs that start later have no time"
            )
        if engine.profiles.settings.extenders:
            found.warnings.append("the forecast asks no extender, and supposes that all agree")
        for defect in engine.take_defects()[:1]:
            log.error("a defect in Moorage", exc_info=defect)
            found.warnings.append(f"the forecast met a defect of Moorage's own: {defect!r}")
        return replace(found, jobs=line)

    def _describe(self) -> None:
        view = self._engine.view
        cause = view.present_causes()
        self._found.jobs = [_waiting(view, cause, *each) for each in self.waiting.items()]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _by_job(tasks: Iterable[Task]) -> dict[Job, list[Task]]:
    jobs: dict[Job, list[Task]] = {}
    for task in tasks:
        jobs.setdefault(task.job, []).append(task)
    return jobs


def _size(tasks: Sequence[Task]) -> tuple[float, int]:
    requests = tasks[0].pod.requests
    return accelerators(requests) * len(tasks), requests.get("cpu", 0) * len(tasks)


def _running(job: Job, tasks: Sequence[Task], future: Future) -> RunningJob:
    end = last_of([future.ends[task] for task in tasks])
    return RunningJob(
        job.gang_name or job.title,
        _queue(tasks[0]),
        len(tasks),
        _time(min(task.since for task in tasks)),
        _time_if_any(end.time),
        end.basis,
        total_of(task.pod.requests for task in tasks),
        list(dict.fromkeys(task.placed.node for task in tasks if task.placed)),
    )


def _waiting(
    view: View, cause: Callable[[Task], Cause], job: Job, tasks: Sequence[Task]
) -> WaitingJob:
    """Call once the engine has decided all that it can at the present time."""
    still = [task for task in (*job.pending, *tasks) if view.waits(task)]
    begun = any(task.placed for task in tasks)
    why = Summary.of(cause(still[0])) if still and not begun else None
    return WaitingJob(
        job=job.gang_name or job.title,
        queue=_queue(tasks[0]),
        pods=len(tasks),
        reason=why.message if why else STARTS_NOW,
        created=_time(min(task.pod.created for task in tasks)),
        requests=requests_of(task.pod for task in tasks),
        reserved=job in view.reservations,
        cause=why,
    )


def _held_by_kueue(view: View, waiting: dict[Job, list[Task]]) -> Iterator[WaitingJob]:
    """Those that have no pods in the line come last, the oldest first. Only Kueue knows when."""
    pods = [task.pod for tasks in waiting.values() for task in tasks]
    listed = {job.gang_name or job.title for job in waiting}
    listed |= {f"{pod.namespace}/{pod.controller.name}" for pod in pods if pod.controller}
    held = each_held(
        sorted(view.cluster.all(KueueWorkload), key=lambda each: (each.created, each.key))
    )
    unlisted = (each for each in held if f"{each[1].namespace}/{each[0]}" not in listed)
    for name, workload, why in unlisted:
        yield WaitingJob(
            job=f"{workload.namespace}/{name}",
            queue="",
            pods=sum(workload.counts.values()),
            reason=why.message,
            created=_time(workload.created),
            cause=why,
        )


def _windows(view: View) -> list[NodeWindow]:
    nodes: dict[Window, list[str]] = {}
    for node, window in sorted(view.windows.items(), key=lambda each: each[::-1]):
        nodes.setdefault(window, []).append(node)
    return [
        NodeWindow(names, _time_if_any(start), _time_if_any(end), queue or None, problem or None)
        for (start, end, queue, problem), names in nodes.items()
    ]


def _queue(task: Task) -> str:
    return task.ask.application.queue.path if task.ask else ""


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(min(seconds, END_OF_TIME)), UTC)


def _time_if_any(seconds: float) -> datetime | None:
    return _time(seconds) if 0 <= seconds < END_OF_TIME else None
