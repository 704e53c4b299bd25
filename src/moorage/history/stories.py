"""Each job's waits, runs and evictions, put together from the records of its pods."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter

import msgspec

from moorage.history.records import (
    PodRecord,
    Selection,
    Source,
    decode_requests,
    in_units,
    moment,
)
from moorage.objects.resources import total_of

# A gang's pods that come this soon after it was evicted, or failed, are its next run. Others are
# a new job of the same name.
_RETRY_SECONDS = 3600.0
_ONE_EVICTION_SECONDS = 30.0

Pods = Sequence[PodRecord]


class Run(msgspec.Struct):
    """A stretch of time in which the job always had a pod on a node."""

    start: datetime
    end: datetime | None
    wait_seconds: float
    pods: int
    nodes: list[str]
    outcome: str
    """`running`, `succeeded`, `failed`, `evicted` or `deleted`."""


class Eviction(msgspec.Struct):
    time: datetime
    pods: list[str]
    nodes: list[str]
    displaced_by: str | None
    reason: str


class Story(msgspec.Struct):
    job: str
    queue: str
    user: str
    state: str
    """`waiting`, or as a run's outcome."""
    pods: int
    requests: dict[str, float]
    """Of the most pods that it had at once. CPU is in cores, and memory in GiB."""
    submitted: datetime
    wait_seconds: float
    run_seconds: float
    runs: list[Run]
    evictions: list[Eviction]


class HistoryReport(msgspec.Struct):
    jobs: list[Story]
    """The newest first."""
    more: bool
    """Whether the limit left some out."""
    complete_since: datetime | None
    """Set by a scheduler that has no database, and so knows only the recent past."""


def history_report(
    source: Source, selection: Selection, most: int | None, now: float
) -> HistoryReport:
    jobs, more = selected_jobs(source, selection, most)
    since = source.complete_since
    stories = [_story(pods, now) for pods in jobs]
    return HistoryReport(stories, more, None if since is None else moment(since))


def selected_jobs(
    source: Source, selection: Selection, most: int | None
) -> tuple[list[Pods], bool]:
    """The newest first, each with its oldest pod first; and whether there are more."""

    def is_selected(pod: PodRecord) -> bool:
        in_time = pod.created < selection.until and (pod.ended or math.inf) >= selection.since
        return in_time and selection.is_of(pod) and selection.job in ("", pod.job, pod.pod)

    found = _jobs(source.jobs(selection, most and most + 1))
    jobs = [pods for pods in found if any(map(is_selected, pods))]
    jobs.sort(key=lambda pods: (-pods[0].created, pods[0].job))
    return jobs[:most], len(jobs) > (most or math.inf)


def _jobs(records: Iterable[PodRecord]) -> Iterator[Pods]:
    named: dict[tuple[str, str], list[PodRecord]] = {}
    for record in sorted(records, key=attrgetter("created", "pod")):
        named.setdefault((record.job, record.job_uid), []).append(record)
    for (_, uid), pods in named.items():
        first, open_until = 0, -math.inf
        for index, pod in enumerate(pods):
            # Creation times are cut down to the second.
            later = pod.created + 1 > open_until and pod.created > pods[first].created
            if later and not uid:
                yield pods[first:index]
                first = index
            retried = _RETRY_SECONDS * (pod.outcome in ("evicted", "failed"))
            open_until = max(open_until, (pod.ended or math.inf) + retried)
        yield pods[first:]


def runs_of(pods: Pods) -> list[Pods]:
    """An evicted pod's grace period does not join its run to the next."""
    runs: list[list[PodRecord]] = []
    busy_until = -math.inf
    for start, _, pod in sorted((p.started, p.uid, p) for p in pods if p.started is not None):
        if start >= busy_until:
            runs.append([])
        runs[-1].append(pod)
        evicted = pod.evicted if pod.outcome in ("", "evicted") else None
        busy_until = max(busy_until, evicted or pod.ended or math.inf)
    return list(runs)


def span_of(run: Pods) -> tuple[float, float]:
    """Its end is infinite while it goes on."""
    return run[0].started or 0.0, max(pod.ended or math.inf for pod in run)


def outcome_of(run: Pods) -> str:
    """By the pods that were there to its end, since one that was replaced decides nothing."""
    last_start = max(pod.started or 0.0 for pod in run)
    outcomes = {pod.outcome or "running" for pod in run if (pod.ended or math.inf) >= last_start}
    if outcomes >= {"evicted", "succeeded"}:  # it went on without those that it could spare
        last = max(run, key=lambda pod: pod.ended or math.inf)
        outcomes -= {"evicted"} if last.evicted is None else set()
    order = ("running", "evicted", "failed", "succeeded")
    return next((outcome for outcome in order if outcome in outcomes), "deleted")


def _story(pods: Pods, now: float) -> Story:
    runs, ran, idle_since = [], 0.0, -math.inf
    unstarted = [pod for pod in pods if pod.started is None]
    for run in runs_of(pods):
        start, end = span_of(run)
        asked = min(pod.created for pod in run)
        wait = round(max(start - max(asked, idle_since), 0.0), 1)
        nodes = sorted({pod.node for pod in run})
        ended = moment(end) if end < math.inf else None
        runs.append(Run(moment(start), ended, wait, len(run), nodes, outcome_of(run)))
        ran, idle_since = ran + max(min(end, now) - start, 0.0), end
    waited, state = sum(run.wait_seconds for run in runs), runs[-1].outcome if runs else ""
    if left := [pod for pod in unstarted if (pod.ended or math.inf) > idle_since]:
        last = max(left, key=lambda pod: pod.ended or math.inf)
        waited += max((last.ended or now) - max(left[0].created, idle_since), 0.0)
        if not last.outcome or last.created + 1 > idle_since:
            state = last.outcome or "waiting"
    largest, newest = _most_at_once(pods), pods[-1]
    requests = in_units(total_of(decode_requests(pod.requests) for pod in largest))
    return Story(
        *(newest.job, newest.queue, pods[0].user, state, len(largest), requests),
        *(moment(pods[0].created), round(waited, 1), round(ran, 1), runs, _evictions(pods)),
    )


def _most_at_once(pods: Pods) -> Pods:
    """A pod's replacement may come while it is still leaving, and is no further pod."""

    def end(pod: PodRecord) -> float:
        return max((pod.evicted or pod.ended or math.inf) - 1, pod.created + 0.5)

    changes = sorted([(pod.created, 1) for pod in pods] + [(end(pod), -1) for pod in pods])
    most, when, present = 0, 0.0, 0
    for time, change in changes:
        if (present := present + change) > most:
            most, when = present, time
    return [pod for pod in pods if pod.created <= when < end(pod)]


def _evictions(pods: Pods) -> list[Eviction]:
    victims = [(p.evicted, p.pod, p) for p in pods if p.evicted and p.outcome in ("", "evicted")]
    groups: list[tuple[float, list[PodRecord]]] = []
    for time, _, pod in sorted(victims, key=lambda victim: victim[:2]):
        began, group = groups[-1] if groups else (-math.inf, [pod])
        again = (pod.started or 0.0) > began
        if (
            again
            or time > began + _ONE_EVICTION_SECONDS
            or group[0].displaced_by != pod.displaced_by
        ):
            groups.append((time, []))
        groups[-1][1].append(pod)
    return [
        Eviction(
            moment(time),
            [pod.pod for pod in group],
            sorted({pod.node for pod in group}),
            group[0].displaced_by or None,
            group[0].reason,
        )
        for time, group in groups
    ]
