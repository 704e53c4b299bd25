"""Finds the one thing that keeps some pending pods from starting, and changes worth trying.

The cause is the one that a decision would give. `remedies` verifies the proposals.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moorage.engine.causes import (
    Cause,
    Gated,
    NoQueue,
    NoRoom,
    OverQuota,
    TooFewMembers,
    Unsupported,
)
from moorage.engine.details import GangTooLarge
from moorage.engine.view import Task, View, Want
from moorage.explain.changes import (
    Change,
    GrantAccess,
    MovePods,
    Remove,
    Select,
    SetMinMember,
    UseQueue,
)
from moorage.explain.nearest import NearMiss, survey
from moorage.explain.proposals import corrections, has_minimum, ways_past_others, within_quota
from moorage.explain.summary import Summary
from moorage.jobs.wants import Wanted
from moorage.objects.quantity import format_amount
from moorage.queues.config import RECOVERY
from moorage.queues.flavors import plain
from moorage.queues.metadata import user_of

_MAX_PODS_TRIED = 2000


@dataclass(frozen=True)
class Obstacle:
    cause: Summary
    nearest: NearMiss | None = None
    proposals: Sequence[tuple[Change, ...]] = ()
    """Guesses at what would remove it, the smallest first. None has been tried."""
    long_shots: Sequence[Change] = ()
    """More guesses, which are not worth combining with others."""
    in_use: str = ""
    """How much of its quota is."""


def find_obstacle(view: View, tasks: Sequence[Task], closely: bool = True) -> Obstacle:
    """`tasks` are pending pods of one job. The first of them that is held back sets the cause."""
    task = tasks[0]
    cause = view.present_causes()(task)
    if not closely:
        return Obstacle(Summary.of(cause))
    if not is_offered(task):
        return _before_any_attempt(view, task, cause)
    want = want_of(tasks)
    found = try_to_start(view, want) or Obstacle(Summary.of(cause))
    shots = list(ways_past_others(view, want, cause))
    if isinstance(cause, NoRoom) and cause.outlook != "never" and (moves := view.moves(want)):
        shots.insert(0, MovePods(tuple(sorted((t.pod.key, node) for t, node in moves.items()))))
    return replace(found, cause=Summary.of(cause), long_shots=shots)


def is_offered(task: Task) -> bool:
    """Whether only quota and nodes stand between the pod and a start."""
    job = task if task.stage else task.job
    passed = not (task.barred or task.nominated or isinstance(task.cause, Gated | Unsupported))
    return passed and bool(job.pending)


def want_of(tasks: Sequence[Task]) -> Want:
    """What must be placed for these pods to start: they, or the gang that they wait with."""
    gang = tasks[0].gang
    if gang is not None and gang.want.count and not any(task.placed for task in gang.want.tasks):
        return gang.want
    if len(tasks) == 1:
        return tasks[0].want
    return Wanted(tasks[:_MAX_PODS_TRIED], min(len(tasks), _MAX_PODS_TRIED))


def try_to_start(view: View, want: Want, lifted: Sequence[Task] = ()) -> Obstacle | None:
    """What stands against starting now. Room held for `lifted` counts as free."""
    if (cause := view.assess(want, lifted)) is None:
        return None
    found = _of_quota(cause, want.count)
    if isinstance(cause, NoRoom):
        with view.probe(want, lifted) as probe:
            seen = survey(view, probe, want)
        too_large = not probe.rows and any(isinstance(d, GangTooLarge) for d in cause.details)
        nearest = None if cause.reserved_for or cause.total or too_large else seen.nearest
        found = Obstacle(Summary.of(cause), nearest, seen.proposals)
    first = list(corrections(view, want, cause))
    # Nobody wants to run anywhere at all because of a typing mistake.
    drops = {
        Remove("spec.nodeSelector", each.replaces) for each in first if isinstance(each, Select)
    }
    drops |= {Remove("spec.affinity.nodeAffinity")} if drops else set()
    rest = [each for each in found.proposals if drops.isdisjoint(each)]
    return replace(found, proposals=[*((each,) for each in first), *rest])


def _of_quota(cause: Cause, pods: int) -> Obstacle:
    if not isinstance(cause, OverQuota) or (blocked := cause.blocked).kind == "order":
        return Obstacle(Summary.of(cause))
    used, limit = (format_amount(plain(blocked.resource), n) for n in (blocked.used, blocked.limit))
    proposals = [(each,) for each in within_quota(blocked, pods)]
    return Obstacle(Summary.of(cause), None, proposals, (), f"{used} of {limit} {blocked.resource}")


def _before_any_attempt(view: View, task: Task, cause: Cause) -> Obstacle:
    gang, changes = task.gang, list[Change]()
    match cause:
        case Gated() if task.pod.spec.scheduling_gates and cause.plugins:
            changes = [Remove("spec.schedulingGates")]
        case NoQueue():
            changes = list(_ways_in(view, task, cause.rejected.denied))
        case TooFewMembers() if gang and has_minimum(gang):
            changes = [SetMinMember(f"{gang.ref.namespace}/{gang.ref.name}", cause.present)]
        case OverQuota():
            return _of_quota(cause, gang.spec.min_members if gang and gang.spec else 1)
    return Obstacle(Summary.of(cause), None, [(change,) for change in changes])


def _ways_in(view: View, task: Task, denied: str) -> Iterator[Change]:
    user = user_of(task.pod)
    if denied:
        yield GrantAccess(denied, user.name)
    for queue in view.tree.root.walk() if view.tree else ():
        if queue.is_leaf and not queue.draining and queue.path != RECOVERY and queue.admits(user):
            yield UseQueue(queue.path)
