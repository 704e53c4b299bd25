"""Recorded jobs as the pods' file of `moorage simulate`."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from moorage.history.records import PodRecord, Selection, Source, decode_requests
from moorage.history.stories import Pods, outcome_of, runs_of, selected_jobs, span_of
from moorage.objects.csv_output import CsvOutput
from moorage.objects.size import accelerators

TRACE = CsvOutput(
    "--trace",
    "a trace",
    "name,gang,arrival,duration,queue,user,priority,limit,pods,cpu_milli,memory_mib,gpu",
)
_HIGHEST_PRIORITY = 10**9 - 1

_Submission = tuple[float, Pods]


class TraceReport(msgspec.Struct):
    rows: list[tuple[str, ...]]
    more: bool


def trace_report(source: Source, selection: Selection, most: int | None, now: float) -> TraceReport:
    """An evicted run is no job of its own: the run that replaced it arrives in its place. A job
    that still runs lasts as long as it has so far, and one that never started is left out."""
    jobs, more = selected_jobs(source, selection, most)
    found = [each for pods in jobs for each in (_lone if pods[0].job_uid else _gang)(pods)]
    found.sort(key=lambda submission: (submission[0], submission[1][0].pod))
    rows: list[tuple[str, ...]] = []
    names = Counter[str]()
    for arrival, pods in found:
        first, (start, end) = pods[0], span_of(pods)
        name = first.pod if first.job_uid else first.job
        names[name] += 1
        name += f" ({names[name]})" if names[name] > 1 else ""
        common = (
            *(name, "" if first.job_uid else name),
            datetime.fromtimestamp(arrival, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            f"{max(min(end, now) - start, 0.0):.1f}",
            *(first.queue, "" if first.user == "nobody" else first.user),
            str(max(-_HIGHEST_PRIORITY, min(first.priority, _HIGHEST_PRIORITY))),
            f"{first.time_limit:.0f}" if first.time_limit else "",
        )
        shapes = Counter(pod.requests for pod in _not_replaced(pods))
        rows += [(*common, str(number), *_size(requests)) for requests, number in shapes.items()]
    return TraceReport(rows, more)


def _lone(pods: Pods) -> Iterator[_Submission]:
    evicted: deque[tuple[float, float]] = deque()
    """When each that has no replacement yet was evicted, and when it arrived."""
    for pod in pods:
        replaces = evicted and evicted[0][0] <= pod.created + 1
        arrival = evicted.popleft()[1] if replaces else pod.created
        if pod.outcome == "evicted":
            evicted.append((pod.evicted or 0.0, arrival))
        elif pod.started is not None:
            yield arrival, [pod]


def _gang(pods: Pods) -> Iterator[_Submission]:
    arrival = math.inf
    for run in runs_of(pods):
        arrival = min(arrival, *(pod.created for pod in run))
        if outcome_of(run) != "evicted":
            yield arrival, run
            arrival = math.inf


def _not_replaced(run: Pods) -> list[PodRecord]:
    last_start = max(pod.started or 0.0 for pod in run)
    return [pod for pod in run if (pod.ended or math.inf) >= last_start]


def _size(requests: str) -> tuple[str, str, str]:
    amounts = decode_requests(requests)
    memory_mib = math.ceil(amounts.get("memory", 0) / 2**20)
    return str(amounts.get("cpu", 0)), str(memory_mib), f"{accelerators(amounts):g}"
