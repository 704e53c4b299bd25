"""YuniKorn's metrics. Written out here, because the client library would add `_total` to names."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

import numpy as np

from moorage.web.answers import Body
from moorage.web.metric_lines import metric_head, metric_line
from moorage.web.yunikorn.forms import resource_name
from moorage.web.yunikorn.queues import Census, maximum, take_census
from moorage.web.yunikorn.records import Records

_BOUNDS = [0.0001, 0.001, 0.01, 0.1, 1, 10, 100, 1000]
_RANGES = ["[0,10%]", *(f"({n}%,{n + 10}%]" for n in range(10, 100, 10))]
_ACTIVE = ("New", "Accepted", "Running", "Completing", "Failing", "Resuming")
_ENDS = ("completed", "failed", "rejected")
_NOT_IN_NAMES = re.compile(r"[^a-zA-Z0-9_:]")

_Samples = Iterable[tuple[Mapping[str, str], float]]


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.seconds = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        """`seconds` is for all the `times` together."""
        self.counts[bisect_left(_BOUNDS, seconds / times)] += times
        self.seconds += seconds

    def lines(self, name: str, **labels: str) -> Iterator[str]:
        for bound, count in zip([*_BOUNDS, "+Inf"], accumulate(self.counts), strict=True):
            yield metric_line(f"{name}_bucket", {**labels, "le": str(bound)}, count)
        yield metric_line(f"{name}_sum", labels, self.seconds)
        yield metric_line(f"{name}_count", labels, sum(self.counts))


class Timings:
    """The engine is timed by the step, and a step's time is shared evenly by its decisions."""

    def __init__(self) -> None:
        self.steps, self.decisions = _Histogram(), _Histogram()
        self.placing, self.preempting = _Histogram(), _Histogram()
        self._preemptions = 0

    def stepped(self, seconds: float, decisions: int, preemptions: int) -> None:
        """`preemptions` is the engine's count of all its searches for victims."""
        searches, self._preemptions = preemptions - self._preemptions, preemptions
        self.steps.observe(seconds)
        if decisions:
            self.decisions.observe(seconds, decisions)
        if searches:
            self.preempting.observe(seconds, searches)
        elif decisions:
            self.placing.observe(seconds, decisions)


def _family(name: str, type_: str, help_: str, samples: _Samples) -> Body:
    yield metric_head(f"yunikorn_{name}", type_, help_).encode()
    for labels, value in samples:
        yield metric_line(f"yunikorn_{name}", labels, value).encode(errors="replace")


def _by(label: str, **values: float) -> _Samples:
    return [({label: key}, value) for key, value in values.items()]


def exposition(records: Records, timings: Timings) -> Body:
    census = yield from take_census(records)
    yield from _of_scheduler(records, census)
    yield from _of_nodes(records)
    yield from _of_queues(records, census)
    yield from _of_timings(timings)
    log = records.events
    kept = log.next_id if log.limits.enabled else 0
    stages = dict.fromkeys(("created", "channeled", "processed", "stored", "collected"), kept)
    for stage, count in (stages | {"not_channeled": 0, "not_stored": 0}).items():
        help_ = "Events. They go straight into the ring, so none is lost on the way."
        yield from _family(f"event_total_{stage}", "gauge", help_, [({}, count)])


def _of_scheduler(records: Records, census: Census) -> Body:
    totals, states = records.totals, census.of("root").states
    errors = sum(n for key, n in records.engine.view.attempts.items() if key[0] == "error")
    pods = {state: totals[state] for state in ("allocated", "released", "rejected")}
    yield from _family(
        "scheduler_container_allocation_attempt_total",
        "counter",
        "Pods, by what became of them.",
        _by("state", **pods, error=errors),
    )
    accepted, rejected = totals["accepted"], totals["rejected"]
    yield from _family(
        "scheduler_application_submission_total",
        "counter",
        "Applications submitted.",
        _by("result", new=accepted + rejected, accepted=accepted, rejected=rejected),
    )
    present = {state.lower(): states[state] for state in _ACTIVE[2:]}
    yield from _family(
        "scheduler_application_total",
        "gauge",
        "Applications, by state.",
        _by("state", **present, completed=totals["completed"], failed=totals["failed"]),
    )


def _of_nodes(records: Records) -> Body:
    usage = records.engine.view.usage()
    cordoned = int(records.engine.view.nodes.unschedulable.sum())
    states = _by(
        "state",
        active=len(usage.nodes),
        failed=len(records.unreadable_nodes),
        draining=cordoned,
        decommissioned=records.totals["decommissioned"],
    )
    yield from _family("scheduler_node", "gauge", "Nodes, by state.", states)
    names = {_NOT_IN_NAMES.sub("_", resource_name(each)): each for each in usage.allocatable}
    for name, resource in names.items():
        counts = np.bincount(usage.tenths(resource) + 1, minlength=11)[1:].tolist()
        samples = [({"range": key}, count) for key, count in zip(_RANGES, counts, strict=True)]
        help_ = "Nodes, by how much of this resource is requested."
        yield from _family(f"scheduler_{name}_node_usage_total", "gauge", help_, samples)


def _of_queues(records: Records, census: Census) -> Body:
    queues = list(records.tree.queues.values())
    states = (
        ({"queue": queue.path, "state": state.lower()}, census.of(queue.path).states[state])
        for queue in queues
        for state in _ACTIVE
    )
    yield from _family("queue_app", "gauge", "Applications in and below each queue.", states)
    counted = list(records.by_queue.items())
    ends = (({"queue": path, "state": end}, n) for (path, end), n in counted if end in _ENDS)
    yield from _family("queue_app_total", "counter", "Applications that have ended.", ends)
    resources = (
        ({"queue": queue.path, "resource": resource_name(name), "state": state}, amount)
        for queue in queues
        for state, some in (
            ("guaranteed", queue.guaranteed),
            ("max", maximum(queue, census)),
            ("allocated", census.of(queue.path).used),
            ("pending", census.of(queue.path).pending),
            ("preempting", dict(queue.preempting)),
            ("maxRunningApps", {"apps": queue.account.max_applications}),
        )
        for name, amount in some.items()
    )
    yield from _family("queue_resource", "gauge", "Each queue's bounds and use.", resources)
    pods: dict[str, Counter[str]] = {}  # two paths may give one name
    for queue in queues:
        own = {state: records.by_queue[queue.path, state] for state in ("allocated", "released")}
        pods.setdefault(_NOT_IN_NAMES.sub("_", queue.path), Counter()).update(own)
    for name, own in pods.items():
        help_ = "Pods placed in this queue, and released."
        yield from _family(f"{name}_queue_container", "counter", help_, _by("state", **own))


def _of_timings(timings: Timings) -> Body:
    for name, help_, histogram in (
        ("scheduling_latency", "Seconds for each decision.", timings.decisions),
        ("scheduling_cycle", "Seconds for each step of the engine.", timings.steps),
        ("trynode_latency", "Seconds for each decision without preemption.", timings.placing),
        ("trynode_evaluation", "The same as trynode_latency.", timings.placing),
        ("trypreemption_latency", "Seconds for each search for victims.", timings.preempting),
    ):
        full = f"yunikorn_scheduler_{name}_milliseconds"
        yield (metric_head(full, "histogram", help_) + "".join(histogram.lines(full))).encode()
    full = "yunikorn_scheduler_node_sorting_latency_milliseconds"
    help_ = "Always empty: queues are kept in order, and never sorted."
    yield metric_head(full, "histogram", help_).encode()
    for level in ("app", "queue"):
        yield "".join(_Histogram().lines(full, level=level)).encode()
