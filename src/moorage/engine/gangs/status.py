"""The status that the operators of a gang's object wait for."""

from collections import Counter
from itertools import chain

from moorage.engine.actions import SetStatus
from moorage.engine.causes import NoRoom, Refusal
from moorage.engine.state.tasks import Gang, Task
from moorage.jobs.convention import MemberCounts
from moorage.objects.meta import Object


def status_of(gang: Gang, group: Object, now: float, ours: tuple[str, ...]) -> list[SetStatus]:
    """Nothing if the status is right, or is not ours to write. `ours` are the scheduler names."""
    if gang.foreign:
        return []
    states = Counter(map(_state, gang.members))
    states.update(each.phase.lower() for each in gang.finished.values())
    cause = next((task.cause for task in gang.pending if task.cause), None)
    message = str(cause) if isinstance(cause, NoRoom | Refusal) else ""
    convention = gang.ref.convention
    writes = [(group, convention.status(group, MemberCounts(**states), now, message))]
    if gang.spec is not None and gang.had_pods:
        started = chain((t.role for t in gang.members if t.bound), (e.role for e in gang.succeeded))
        writes += convention.statuses_inside(group, gang.spec, started, now, message)
    due = {
        (
            type(each),
            each.name,
            each.metadata.resource_version,
            *states.items(),
            "conditions" in status and message,
        ): (each, status)
        for each, status in writes
        if status
    }
    sent, gang.status = gang.status, set(due) if due else gang.status
    # Only its owner can tell whose a group is before its pods exist.
    names = () if gang.had_pods or convention.scheduler_name in ours else ours
    return [
        SetStatus(*write, if_owner_names=names) for basis, write in due.items() if basis not in sent
    ]


def _state(task: Task) -> str:
    if not task.bound:
        return "pending"
    return "running" if task.pod.status.phase == "Running" else "bound"
