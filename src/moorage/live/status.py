"""The metrics that are read off the scheduler's state at each scrape."""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from moorage.engine.engine import Engine
from moorage.engine.view import Stage, Task
from moorage.live.scheduler import Scheduler
from moorage.web.metric_lines import metric_family

_QUEUES = {
    Stage.ACTIVE: "active",
    Stage.BACKOFF: "backoff",
    Stage.CONSULTING: "backoff",
    Stage.GATED: "gated",
}


class StatusCollector(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        yield from _of_engine(self._scheduler.driver.engine)
        yield from _of_reads(self._scheduler)
        yield from _of_writes(self._scheduler)


def _queue_of(task: Task) -> str:
    stage = task.stage or (task.gang.stage if task.gang else None)
    return _QUEUES.get(stage, "unschedulable") if stage else "unschedulable"


def _of_engine(engine: Engine) -> Iterator[Metric]:
    pending = Counter(dict.fromkeys([*_QUEUES.values(), "unschedulable"], 0))
    by_plugin: Counter[tuple[str, str]] = Counter()
    for task in engine.view.tasks.values():
        if task.placed is None and task.profile is not None and not task.leaving:
            pending[_queue_of(task)] += 1
            for plugin in task.cause.plugins if task.cause else ():
                by_plugin[plugin, task.profile.name] += 1
    cluster, results = engine.view.cluster, ("scheduled", "unschedulable", "error")
    sizes = {
        "nodes": len(cluster.table.names),
        "pods": len(cluster.pods) + len(cluster.strays) - cluster.held,
        "assumed_pods": len(engine.view.assumed),
    }
    attempts = {(result, name): 0 for name in engine.profiles.by_name for result in results}
    yield metric_family("scheduler_pending_pods", "Pods that wait, by where.", "queue", pending)
    yield metric_family(
        "scheduler_unschedulable_pods", "Pods that a plugin rejected.", "plugin profile", by_plugin
    )
    yield metric_family("scheduler_cache_size", "Nodes, and pods on nodes.", "type", sizes)
    yield metric_family(
        "scheduler_schedule_attempts_total",
        "Attempts to place a pod.",
        "result profile",
        attempts | engine.view.attempts,
    )
    preemptions = {(): engine.view.preemption_attempts}
    yield metric_family(
        "scheduler_preemption_attempts_total", "Searches for victims.", "", preemptions
    )


def _of_reads(scheduler: Scheduler) -> Iterator[Metric]:
    if (leadership := scheduler.leadership) is not None:
        leading = {leadership.election.name: leadership.leading}
        yield metric_family("leader_election_master_status", "1 on the leader.", "name", leading)
    host = urlsplit(scheduler.credentials.server).netloc
    requests: Counter[tuple[str, str, str]] = Counter()
    for client in scheduler.clients:
        for (method, status), count in client.answers.copy().items():  # one has its own thread
            requests[str(status or "<error>"), method, host] += count
    yield metric_family(
        "rest_client_requests_total", "Requests to the API server.", "code method host", requests
    )
    up: dict[tuple[str, str], bool] = {}
    informers: list[Any] = [
        *scheduler.watches.informers.values(),
        *scheduler.reloader.maps.informers,
    ]
    for each in informers:
        key = each.kind.API_VERSION, each.kind.PLURAL
        up[key] = up.get(key, True) and each.synced.is_set() and each.error is None
    yield metric_family("moorage_watch_up", "0 while a watch fails.", "api_version resource", up)


def _of_writes(scheduler: Scheduler) -> Iterator[Metric]:
    backlog = {"changes": scheduler.driver.backlog}
    if (dispatcher := scheduler.dispatcher) is not None:
        backlog |= dispatcher.backlog
        doubts, dropped = {(): dispatcher.binder.doubts}, {(): dispatcher.recorder.dropped}
        yield metric_family(
            "moorage_ambiguous_binds_total", "Binds with no clear answer.", "", doubts
        )
        yield metric_family("moorage_events_dropped_total", "Events never written.", "", dropped)
    yield metric_family("moorage_backlog", "Work that is queued or under way.", "of", backlog)
