"""The status that the operators of a gang's object wait for."""

from collections import Counter

from moorage.engine.actions import SetStatus
from moorage.engine.causes import NoRoom, Refusal
from moorage.engine.state.tasks import Gang, Task
from moorage.jobs.convention import MemberCounts
from moorage.objects.meta import Object


def status_of(gang: Gang, group: Object, now: float, ours: tuple[str, ...]) -> SetStatus | None:
    """None if the status is right, or is not ours to write. `ours` are the scheduler names."""
    if gang.foreign:
        return None
    states = Counter(map(_state, gang.members))
    states.update(each.phase.lower() for each in gang.finished.values())
    cause = next((task.cause for task in gang.pending if task.cause), None)
    message = str(cause) if isinstance(cause, NoRoom | Refusal) else ""
    convention = gang.ref.convention
    status = convention.status(group, MemberCounts(**states), now, message)
    basis = group.metadata.resource_version, tuple(states.items()), message
    if not status or basis == gang.status:
        return None
    gang.status = basis
    # Only its owner can tell whose a group is before its pods exist.
    known = gang.had_pods or convention.scheduler_name in ours
    return SetStatus(group, status, if_owner_names=() if known else ours)


def _state(task: Task) -> str:
    if not task.bound:
        return "pending"
    return "running" if task.pod.status.phase == "Running" else "bound"
