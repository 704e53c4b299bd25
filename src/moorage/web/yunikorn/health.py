"""Checks of the scheduler's books. Each node, pod and queue is checked at one moment."""

from collections import defaultdict
from collections.abc import Iterator

from moorage.engine.causes import Failure
from moorage.engine.view import Task, View
from moorage.objects.quantity import MAX_REQUEST
from moorage.objects.resources import add, total_of
from moorage.queues import Queue
from moorage.web.pacing import Work
from moorage.web.yunikorn.forms import Json, sparse
from moorage.web.yunikorn.records import Records

_ERRORS = "Scheduling errors", "No pod's last attempt ended in an error"
_FAILED_NODES = "Failed nodes", "Every node's capacity can be read"
_NEGATIVE_QUEUES = "Negative resources", "No queue uses less than nothing"
_NEGATIVE_NODES = "Negative resources", "No node's pods request more than it has"
_QUEUE_TOTALS = "Consistency of data", "Each queue's use is the sum of what is in it"
_NODE_TOTALS = "Consistency of data", "Each node's use is the sum of its pods"
_ON_NODES = "Orphan allocation on node check", "Each pod on a node is known"
_IN_APPLICATIONS = "Orphan allocation on app check", "Each placed pod is on its node and charged"
_CHECKS = (
    _ERRORS,
    _FAILED_NODES,
    _NEGATIVE_QUEUES,
    _NEGATIVE_NODES,
    _QUEUE_TOTALS,
    _NODE_TOTALS,
    _ON_NODES,
    _IN_APPLICATIONS,
)
_MOST_NAMED = 10

_Findings = Iterator[tuple[tuple[str, str], str]]


def check(records: Records) -> Work[Json]:
    view = records.engine.view
    faults: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    faults[_FAILED_NODES] = sorted(records.unreadable_nodes)

    def note(findings: _Findings) -> None:
        for failed, culprit in findings:
            faults[failed].append(culprit)

    for name in list(view.nodes.names):
        note(_of_node(view, name))
        yield
    for uid in list(view.tasks):
        if (task := view.tasks.get(uid)) is not None:
            note(_of_pod(view, task))
        yield
    for queue in list(records.tree.queues.values()):
        note(_of_queue(queue))
        yield
    checks = [
        {"Name": each[0], "Succeeded": not faults[each], "Description": each[1]}
        | sparse(DiagnosisMessage=_list(faults[each]))
        for each in _CHECKS
    ]
    return {"Healthy": not any(faults.values()), "HealthChecks": checks}


def _list(culprits: list[str]) -> str:
    more = len(culprits) - _MOST_NAMED
    return "; ".join(culprits[:_MOST_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def _of_node(view: View, name: str) -> _Findings:
    table = view.cluster.table
    if (row := table.rows.get(name)) is None:
        return
    real, held = {"pods": 0}, {"pods": 0}
    for uid, placed in view.cluster.pods_on.get(name, {}).items():
        totals = held if placed.held else real
        totals["pods"] += 1
        add(totals, placed.pod.requests)
        if uid not in view.tasks:
            yield _ON_NODES, f"{placed.pod.key} on {name}"
    for resource, column in table.requested.items():
        used = real.get(resource, 0)
        if column.cells[row] != min(used + held.get(resource, 0), MAX_REQUEST):
            yield _NODE_TOTALS, f"{resource} on {name}"
        if used > table.allocatable[resource].cells[row]:
            yield _NEGATIVE_NODES, f"{resource} on {name}"


def _of_pod(view: View, task: Task) -> _Findings:
    if task.placed is None:
        if isinstance(cause := view.cause(task), Failure):
            yield _ERRORS, f"{task.pod.key}: {cause}"
    elif view.cluster.find(task.pod.uid) is not task.placed or (
        task.ask is not None and not task.ask.charged and not task.leaving
    ):
        yield _IN_APPLICATIONS, task.pod.key


def _of_queue(queue: Queue) -> _Findings:
    parts = total_of(each.used for each in queue.applications.values())
    for child in queue.children.values():
        add(parts, child.used)
    for resource in sorted({*parts, *queue.used}):
        if queue.used.get(resource, 0) < 0:
            yield _NEGATIVE_QUEUES, f"{resource} in {queue.path}"
        if queue.used.get(resource, 0) != parts.get(resource, 0):
            yield _QUEUE_TOTALS, f"{resource} in {queue.path}"
