"""Copies an engine's state into a `Page`, in steps between which the engine may go on."""

import heapq
from collections.abc import Hashable

from moorage.cluster.usage import NodeUsage, total
from moorage.engine.view import Task, View
from moorage.explain.changes import show_taint
from moorage.explain.summary import Summary
from moorage.jobs.yunikorn_labels import given_application_id, is_placeholder
from moorage.objects.node import HOSTNAME, ZONE, Node
from moorage.objects.resources import add
from moorage.queues import Queue
from moorage.queues.metadata import NOBODY, user_of
from moorage.web.dashboard.model import (
    Amounts,
    Configuration,
    Grouping,
    JobRow,
    NodeColumns,
    NodeDetail,
    NodePod,
    Page,
    QueueRow,
    Source,
)
from moorage.web.pacing import Work

MOST_JOBS = 500
"""Of those that wait, and again of the others."""
_MOST_NODES_OF_A_JOB = 128
_MOST_LABEL_VALUES = 256
_MOST_LABELS = 16


def build_page(
    view: View, source: Source, now: float, text: str = "", most_jobs: int = MOST_JOBS
) -> Work[Page]:
    """If there are too many jobs to list, those that mention `text` are preferred."""
    usage = view.usage()
    nodes = yield from _nodes(usage)
    tally = _Tally(view, {name: index for index, name in enumerate(nodes.names)})
    for task in list(view.tasks.values()):
        tally.count(task)
        yield
    waiting: list[tuple[bool, float, int, JobRow]] = []
    others: list[tuple[bool, float, int, JobRow]] = []
    for job in tally.jobs.values():
        hidden = bool(text) and not _mentions(job, text.lower())
        if job.waiting:
            waiting.append((hidden, job.waiting_since, len(waiting), job))
        else:
            others.append((hidden, -job.since, len(others), job))
        yield
    listed = [each[-1] for some in (waiting, others) for each in heapq.nsmallest(most_jobs, some)]
    queues = yield from _queues(view, tally)
    config = view.queues
    return Page(
        time=now,
        source=source,
        capacity={name: total(column) for name, column in usage.allocatable.items()},
        used={name: total(column) for name, column in usage.requested.items()},
        has_queues=config is not None,
        queues=queues,
        nodes=nodes,
        jobs=listed,
        job_count=len(tally.jobs),
        waiting_jobs=len(waiting),
        waiting_pods=sum(each[-1].waiting for each in waiting),
        configuration=Configuration(
            list(view.profiles.by_name),
            config.checksum if config else "",
            list(config.warnings) if config else [],
        ),
    )


def _mentions(job: JobRow, text: str) -> bool:
    return text in f"{job.namespace}/{job.name} {job.queue} {job.user} {job.kind}".lower()


class _Tally:
    def __init__(self, view: View, rows: dict[str, int]) -> None:
        self._view = view
        self._rows = rows
        self.jobs: dict[Hashable, JobRow] = {}

    def count(self, task: Task) -> None:
        placed, pod = task.placed, task.pod
        if task.leaving or (placed is None and task.profile is None):
            return
        try:
            requests = pod.size.requests
        except ValueError:
            requests = {}
        job = self._job_of(task)
        stand_in = task.placeholder
        job.placeholders += stand_in
        if placed is not None:
            job.running += not stand_in
            job.pod = job.pod or pod.key
            row = self._rows.get(placed.node)
            if row is not None and len(job.nodes) < _MOST_NODES_OF_A_JOB:
                job.nodes.append(row)
        elif not stand_in:
            if not job.waiting:
                job.pod, job.cause = pod.key, Summary.of(self._view.cause(task))
                job.waiting_since = pod.created or task.seen_at
            job.waiting += 1
        amounts = job.pending if placed is None else job.used
        amounts["pods"] = amounts.get("pods", 0) + 1
        add(amounts, requests)

    def _job_of(self, task: Task) -> JobRow:
        pod, gang = task.pod, task.gang
        meta = pod.metadata
        queue = task.ask.application.queue.path if task.ask else ""
        if gang is not None and gang.spec is None and gang.ref.convention.kind is None:
            gang = None  # an application that declares no task groups
        if gang is not None:
            kind, name = "Gang", gang.name.removeprefix(f"{meta.namespace}/")
        elif name := given_application_id(meta.labels, meta.annotations):
            kind = "Application"
        elif owner := pod.controller:
            kind, name = owner.kind, owner.name
        else:
            kind, name = "Pod", meta.name
        key = kind, meta.namespace, name, queue
        job = self.jobs.get(key)
        if job is None:
            user = task.ask.application.user if task.ask else user_of(pod)
            minimum = gang.spec.min_members if gang and gang.spec else 0
            who, since = "" if user is NOBODY else user.name, pod.created or task.seen_at
            job = self.jobs[key] = JobRow(name, meta.namespace, kind, queue, who, since, minimum)
        return job


def _queues(view: View, tally: _Tally) -> Work[list[QueueRow]]:
    tree = view.tree
    rows = {}
    for queue in list(tree.root.walk()) if tree else ():
        rows[queue.path] = _row(queue)
        yield
    for job in tally.jobs.values():
        if tree is None:
            row = rows.setdefault(job.namespace, QueueRow(job.namespace, {}, {}))
            add(row.used, job.used)
            add(row.pending, job.pending)
        path = job.queue if job.pending else ""
        while path in rows:
            add(rows[path].pending, job.pending)
            path = path.rpartition(".")[0]
        yield
    return list(rows.values()) if tree else sorted(rows.values(), key=lambda row: row.path)


def _row(queue: Queue) -> QueueRow:
    properties, account = queue.properties, queue.account
    notes = {
        "dynamic": queue.spec is None,
        "draining": queue.draining,
        "fair": queue.is_leaf and properties.fair,
        "strict FIFO": queue.is_leaf and properties.strict_fifo,
        f"{account.applications} of {account.max_applications} apps": account.max_applications,
    }
    # Room that is held for a pod is charged while its victims still are, so leave those out.
    used: Amounts = {name: queue.staying(name) for name in queue.used}
    return QueueRow(
        queue.path,
        used,
        {},
        dict(queue.guaranteed),
        dict(queue.max),
        len(queue.lineage) - 1,
        queue.is_leaf,
        [note for note, applies in notes.items() if applies],
    )


def _nodes(usage: NodeUsage) -> Work[NodeColumns]:
    names, cordoned, held = [], [], []
    values: dict[str, set[str]] = {}
    for index, node in enumerate(usage.nodes):
        names.append(node.metadata.name)
        if node.spec.unschedulable:
            cordoned.append(index)
        if node.metadata.name in usage.held:
            held.append(index)
        for key, value in node.metadata.labels.items():
            (values.get(key) or values.setdefault(key, set())).add(value)
        yield
    labels: dict[str, Grouping] = {}
    for key in sorted(values, key=lambda key: (key != ZONE, len(values[key]) < 2, key)):
        if key != HOSTNAME and len(values[key]) <= _MOST_LABEL_VALUES:
            if (grouping := _grouping(usage.nodes, key)) is not None:
                labels[key] = grouping
            if len(labels) == _MOST_LABELS:
                break
            yield
    return NodeColumns(
        names,
        {name: column.tolist() for name, column in usage.allocatable.items()},
        {name: column.tolist() for name, column in usage.requested.items()},
        cordoned,
        held,
        labels,
    )


def _grouping(nodes: list[Node], key: str) -> Grouping | None:
    """None if the label would put all nodes together, or each apart."""
    numbers: dict[str, int] = {}
    found = (node.metadata.labels.get(key) for node in nodes)
    of = [numbers.setdefault("" if v is None else v or "(set)", len(numbers)) for v in found]
    return Grouping(list(numbers), of) if 1 < len(numbers) < len(nodes) else None


def node_detail(view: View, name: str) -> NodeDetail | None:
    if (node := view.node(name)) is None:
        return None
    pods = []
    for task, placed in view.on(name):
        pod = placed.pod
        queue = task.ask.application.queue.path if task.ask else ""
        shown = NodePod(pod.key, queue, dict(pod.requests), "running" if task.bound else "binding")
        if placed.held or task.leaving:
            shown.state = "held" if placed.held else "leaving"
        elif is_placeholder(pod):
            shown.state = "placeholder"
        pods.append(shown)
    return NodeDetail(node.labels, [show_taint(each) for each in node.spec.taints], pods)
