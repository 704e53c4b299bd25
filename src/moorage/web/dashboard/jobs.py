"""A row for each job, from the engine's pods."""

import math
from collections.abc import Hashable, Mapping, Sequence

from moorage.engine.view import Task, View
from moorage.explain.explaining import of_another_scheduler
from moorage.explain.selecting import job_name, queue_name, requests_of, wait_of
from moorage.explain.summary import Summary
from moorage.jobs.yunikorn_labels import given_application_id
from moorage.objects.pod import Pod
from moorage.queues.metadata import NOBODY, user_of
from moorage.web.dashboard.model import Amounts, JobRow, Wait
from moorage.web.pacing import Work


def job_rows(view: View, node_rows: Mapping[str, int]) -> Work[list[JobRow]]:
    jobs: dict[str, list[Task]] = {}
    for task in list(view.tasks.values()):
        if task.placed is not None or not task.leaving:
            jobs.setdefault(job_name(task.pod, task), []).append(task)
        yield
    rows = []
    for name, tasks in jobs.items():
        rows += [_row(view, name, some, node_rows) for some in _by_queue(tasks)]
        yield
    return rows


def user_name(pod: Pod, task: Task | None) -> str:
    user = task.ask.application.user if task and task.ask else user_of(pod)
    return "" if user is NOBODY else user.name


def _by_queue(tasks: list[Task]) -> list[list[Task]]:
    """A workload may spread over queues, and each queue's totals must be its own."""
    if len(tasks) == 1:
        return [tasks]
    queues: dict[str, list[Task]] = {}
    for task in tasks:
        queues.setdefault(queue_name(task), []).append(task)
    if len(queues) > 1 and (unplaced := queues.pop("", None)):
        next(iter(queues.values())).extend(unplaced)
    return list(queues.values())


def _row(view: View, name: str, tasks: Sequence[Task], node_rows: Mapping[str, int]) -> JobRow:
    first, real = tasks[0], [task for task in tasks if not task.placeholder]
    row = JobRow(
        name,
        _kind(first),
        min(task.pod.created or task.seen_at for task in tasks),
        [task.pod.metadata.name for task in real],
        queue_name(first),
        user_name(first.pod, first),
        list({owner.name: None for task in real if (owner := task.pod.controller)}),
        first.gang.spec.min_members if first.gang and first.gang.spec else 0,
        placeholders=len(tasks) - len(real),
        foreign=all(task.profile is None for task in tasks),
    )
    if placed := [task for task in tasks if task.placed is not None]:
        staying = [task for task in placed if not task.leaving]
        row.running = sum(not task.placeholder for task in staying)
        row.leaving = sum(task.leaving and not task.placeholder for task in placed)
        row.used, row.started = _amounts(staying), min(task.since for task in placed)
        if (last := max(task.since + task.limit for task in placed)) < math.inf:
            row.deadline = last
        nodes = {node_rows.get(task.placed.node) for task in placed if task.placed}
        row.nodes = [node for node in nodes if node is not None]
    if pending := [task for task in tasks if task.placed is None and not task.leaving]:
        row.pending, row.waits = _amounts(pending), _waits(view, pending)
        row.waiting_since = min(task.pod.created or task.seen_at for task in pending)
        deciding = {*pending, *(task.gang for task in pending)}
        if kept := [each for job, each in view.reservations.items() if job in deciding]:
            row.reserved = [node_rows[n] for each in kept for n in each.held if n in node_rows]
    return row


def _kind(task: Task) -> str:
    pod, gang = task.pod, task.gang
    # An application that declares no task groups has a gang too, which holds nothing back.
    if gang is not None and (gang.spec is not None or gang.ref.convention.kind is not None):
        return "Gang"
    if given_application_id(pod.metadata.labels, pod.metadata.annotations):
        return "Application"
    return owner.kind if (owner := pod.controller) else "Pod"


def _amounts(tasks: Sequence[Task]) -> Amounts:
    return requests_of(task.pod for task in tasks) | {"pods": len(tasks)} if tasks else {}


def _waits(view: View, pending: Sequence[Task]) -> list[Wait]:
    if not (real := [task for task in pending if not task.placeholder]):
        return []
    gang = real[0].gang
    if gang is not None and gang.spec is not None and not gang.under_way:
        lead = next((task for task in gang.pending if not task.placeholder), real[0])
        return [Wait(lead.pod.key, len(real), _cause(view, lead))]
    alike: dict[Hashable, list[Task]] = {}
    for task in real:
        alike.setdefault(wait_of(task), []).append(task)
    return [Wait(some[0].pod.key, len(some), _cause(view, some[0])) for some in alike.values()]


def _cause(view: View, task: Task) -> Summary:
    if task.profile is None:
        return of_another_scheduler(view, task.pod)
    return Summary.of(view.cause(task))
