"""Slips in a pod's own labels and annotations, which are likelier at fault than any quota."""

from moorage.engine.details import Detail, NoSuchTaskGroup, OtherQueue
from moorage.engine.state.tasks import Task
from moorage.jobs.yunikorn_labels import given_application_id
from moorage.queues import Ask
from moorage.queues.metadata import requested_queue


def slips_of(task: Task) -> tuple[Detail, ...]:
    found: list[Detail] = []
    if task.ask is not None and (other := _other_queue(task.ask)):
        found.append(other)
    declared = task.gang.spec.placeholders if task.gang and task.gang.spec else {}
    if declared and task.role and task.role not in declared:
        found.append(NoSuchTaskGroup(task.role, tuple(declared)))
    return tuple(found)


def _other_queue(ask: Ask) -> OtherQueue | None:
    pod, application = ask.pod, ask.application
    named, leaf = requested_queue(pod.labels, pod.annotations), application.queue
    name = named.lower()
    if name in ("", leaf.path) or leaf.path.endswith(f".{name.replace('.', '_dot_')}"):
        return None
    path = name if name.startswith("root.") else f"root.{name}"
    queue = next((each for each in leaf.lineage[-1].walk() if each.path == path), None)
    first, has_id = application.originator, given_application_id(pod.labels, pod.annotations)
    if queue is None:
        why = OtherQueue.MISSING
    elif not queue.is_leaf or queue.draining:
        why = "that one takes no applications"
    elif not queue.admits(application.user):
        why = "its user may not submit there"
    elif requested_queue(first.labels, first.annotations) != named and has_id:
        why = OtherQueue.BY_APPLICATION
    else:
        why = "the placement rules decide the queue"
    return OtherQueue(named, leaf.path, why)
