"""Finds the one thing that keeps some pending pods from starting, and changes worth trying.

The cause is the one that a decision would give. `remedies` verifies the proposals.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from moorage.engine.causes import (
    Cause,
    Failure,
    Gated,
    InLine,
    MakingWay,
    NoQueue,
    NoRoom,
    OverQuota,
    Refusal,
    TooFewMembers,
    Unsupported,
)
from moorage.engine.view import Task, View, Want
from moorage.explain.changes import (
    Change,
    GrantAccess,
    MovePods,
    RaiseLimit,
    Remove,
    Request,
    SetMinMember,
    UseQueue,
)
from moorage.explain.nearest import NearMiss, Survey, survey
from moorage.explain.summary import Summary
from moorage.framework.extenders.plugin import Extenders
from moorage.jobs.wants import Wanted
from moorage.objects.quantity import format_amount
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.config import RECOVERY
from moorage.queues.metadata import user_of

_MAX_PODS_TRIED = 2000


@dataclass(frozen=True)
class Obstacle:
    cause: Summary
    nearest: NearMiss | None = None
    proposals: Sequence[tuple[Change, ...]] = field(default=())
    """Guesses at what would remove it, the smallest first. None has been tried."""


def find_obstacle(view: View, tasks: Sequence[Task]) -> Obstacle:
    """`tasks` are pending pods of one job. The first of them that is held back sets the cause."""
    task = tasks[0]
    last = view.cause(task)
    if held := _before_any_attempt(view, task, last):
        return held
    want = want_of(tasks)
    if found := try_to_start(view, want, moving=True):
        return found
    # A question runs neither Reserve nor Permit, and asks no extender.
    if isinstance(last, Refusal) or Extenders.name in last.plugins:
        return Obstacle(Summary.of(last))
    return Obstacle(Summary.of(InLine()))


def want_of(tasks: Sequence[Task]) -> Want:
    """What must be placed for these pods to start: they, or the gang that they wait with."""
    gang = tasks[0].gang
    if gang is not None and gang.want.count and not any(task.placed for task in gang.want.tasks):
        return gang.want
    if len(tasks) == 1:
        return tasks[0].want
    return Wanted(tasks[:_MAX_PODS_TRIED], min(len(tasks), _MAX_PODS_TRIED))


def try_to_start(
    view: View, want: Want, lifted: Sequence[Task] = (), moving: bool = False
) -> Obstacle | None:
    """What stands against starting now. Room held for `lifted` counts as free."""
    match cause := view.assess(want, lifted):
        case None:
            return None
        case OverQuota():
            return _over_quota(cause, want.count)
        case NoRoom():
            with view.probe(want, lifted) as probe:
                found = _no_room(cause, survey(view, probe, want.count))
            if moving and (moves := view.moves(want, lifted)):
                change = MovePods(tuple(sorted((t.pod.key, node) for t, node in moves.items())))
                return replace(found, proposals=[(change,), *found.proposals])
            return found
    return Obstacle(Summary.of(cause))


def _before_any_attempt(view: View, task: Task, cause: Cause) -> Obstacle | None:
    gang, changes = task.gang, list[Change]()
    gathering = gang is not None and not gang.pending
    match cause:
        case Gated() if task.pod.spec.scheduling_gates and cause.plugins:
            changes = [Remove("spec.schedulingGates")]
        case NoQueue():
            changes = list(_ways_in(view, task, cause.rejected.denied))
        case TooFewMembers() if gang and gang.ref.convention.kind:
            changes = [SetMinMember(f"{gang.ref.namespace}/{gang.ref.name}", cause.present)]
        case OverQuota() if gang and gathering and not gang.under_way:
            return _over_quota(cause, gang.spec.min_members if gang.spec else 1)
        case Gated() | Failure() | MakingWay() | Unsupported():
            pass
        case _ if isinstance(cause, NoRoom) or not (gathering and cause.kind == "gang"):
            return None
    return Obstacle(Summary.of(cause), None, [(change,) for change in changes])


def _ways_in(view: View, task: Task, denied: str) -> Iterator[Change]:
    user = user_of(task.pod)
    if denied:
        yield GrantAccess(denied, user.name)
    for queue in view.tree.root.walk() if view.tree else ():
        if queue.is_leaf and not queue.draining and queue.path != RECOVERY and queue.admits(user):
            yield UseQueue(queue.path)


def _over_quota(cause: OverQuota, pods: int) -> Obstacle:
    if (blocked := cause.blocked).kind == "order":
        return Obstacle(Summary.of(cause))
    name = blocked.resource
    enough = format_amount(name, blocked.used + blocked.needed)
    proposals: list[tuple[Change, ...]] = []
    if name not in (APPLICATIONS, "pods"):
        each = (blocked.limit - blocked.used) // pods
        proposals += [
            (smaller,) for smaller in Request.if_useful(name, blocked.needed // pods, each)
        ]
    proposals.append((RaiseLimit(blocked.queue.path, blocked.kind, blocked.name, name, enough),))
    return Obstacle(Summary.of(cause), None, proposals)


def _no_room(cause: NoRoom, found: Survey) -> Obstacle:
    nearest = None if cause.reserved_for or cause.total else found.nearest
    return Obstacle(Summary.of(cause), nearest, found.proposals)
