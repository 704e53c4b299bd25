"""The status that the operators of a gang's object wait for."""

from collections import Counter

from moorage.engine.actions import SetStatus
from moorage.engine.causes import NoRoom, Refusal
from moorage.engine.state.tasks import Gang, Task
from moorage.jobs.convention import MemberCounts
from moorage.jobs.conventions.kubernetes_composite import Tree
from moorage.objects.meta import Object


def status_of(gang: Gang, group: Object, now: float, ours: tuple[str, ...]) -> list[SetStatus]:
    """Nothing if the status is right, or is not ours to write. `ours` are the scheduler names."""
    if gang.foreign:
        return []
    states = Counter(map(_state, gang.members))
    states.update(each.phase.lower() for each in gang.finished.values())
    cause = next((task.cause for task in gang.pending if task.cause), None)
    message = str(cause) if isinstance(cause, NoRoom | Refusal) else ""
    if isinstance(group, Tree):
        return _of_tree(gang, group, now, message)
    convention = gang.ref.convention
    status = convention.status(group, MemberCounts(**states), now, message)
    basis = (
        group.metadata.resource_version,
        tuple(states.items()),
        "conditions" in status and message,
    )
    if not status or basis == gang.status:
        return []
    gang.status = basis
    # Only its owner can tell whose a group is before its pods exist.
    known = gang.had_pods or convention.scheduler_name in ours
    return [SetStatus(group, status, if_owner_names=() if known else ours)]


def _of_tree(gang: Gang, tree: Tree, now: float, message: str) -> list[SetStatus]:
    if gang.spec is None or not gang.had_pods:
        return []
    started = [t.role for t in gang.members if t.bound] + [each.role for each in gang.succeeded]
    due = {
        (each.uid, each.metadata.resource_version, status["conditions"][0]["message"]): (
            each,
            status,
        )
        for each, status in tree.statuses(gang.spec, started, now, message)
    }
    sent, gang.status = gang.status if isinstance(gang.status, set) else (), set(due)
    return [SetStatus(*write) for basis, write in due.items() if basis not in sent]


def _state(task: Task) -> str:
    if not task.bound:
        return "pending"
    return "running" if task.pod.status.phase == "Running" else "bound"
