"""Finds the one thing that keeps some pending pods from starting, and changes worth trying.

It leaves the engine as it found it, and must not be called inside a trial. `why_remedies` turns
the proposals into verified remedies.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from moorage.engine.engine import Engine
from moorage.engine.tasks import Task, Waiting, Want
from moorage.engine.why_changes import (
    Change,
    GrantAccess,
    RaiseLimit,
    Remove,
    Request,
    SetMinMember,
    UseQueue,
)
from moorage.engine.why_nodes import NearMiss, survey
from moorage.framework.extenders.plugin import Extenders
from moorage.framework.step import PluginError
from moorage.objects.quantity import format_amount
from moorage.queues import Blocked
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.config import RECOVERY
from moorage.queues.metadata import user_of

CauseKind = Literal[
    "gate",
    "acl",
    "placement",
    "quota",
    "order",
    "gang",
    "nodes",
    "numa",
    "volume",
    "devices",
    "preemption",
    "error",
]
_KIND_OF_PLUGIN: dict[str, CauseKind] = {
    "NodeResourceTopology": "numa",
    "Volume": "volume",
    "NodeVolumeLimits": "volume",
    "DynamicResources": "devices",
}
_DENIED_QUEUE = re.compile(r"no ACL lets user .* submit to queue ([^\s;]+)")
_MAX_PODS_TRIED = 2000


class Cause(msgspec.Struct, frozen=True):
    kind: CauseKind
    message: str


@dataclass(frozen=True)
class Obstacle:
    cause: Cause
    nearest: NearMiss | None = None
    proposals: Sequence[tuple[Change, ...]] = field(default=())
    """Guesses at what would remove it, the smallest first. None has been tried."""


def find_obstacle(engine: Engine, tasks: Sequence[Task]) -> Obstacle:
    """`tasks` are pending pods of one job. The first of them that is held back sets the cause."""
    task = tasks[0]
    waiting = task.verdict or task.waiting
    if task.hold is not None and not task.hold.reservation:
        message = f"it has room on {task.hold.placed.node} as soon as the pods in its way have left"
        return Obstacle(Cause("preemption", message))
    if waiting is not None and (held := _held_back(engine, task, waiting)):
        return held
    want = want_of(tasks)
    if found := try_to_start(engine, want):
        return _behind_reservations(engine, want, found)
    # A trial runs neither Reserve nor Permit, and asks no extender.
    refused = (task.gang or task).errors or (waiting and Extenders.name in waiting.plugins)
    if waiting is not None and waiting.kind == "nodes" and refused:
        return Obstacle(Cause("nodes", waiting.message))
    if waiting is not None and waiting.kind == "gang":  # such as a PodGroup's minResources
        return Obstacle(Cause("gang", waiting.message))
    return Obstacle(Cause("order", "nothing stops it but the pods ahead of it in the queue"))


def want_of(tasks: Sequence[Task]) -> Want:
    """What must be placed for these pods to start: they, or the gang that they wait with."""
    gang = tasks[0].gang
    if gang is not None and gang.want.count and not any(task.placed for task in gang.want.tasks):
        return gang.want
    return Want(tasks[:_MAX_PODS_TRIED], min(len(tasks), _MAX_PODS_TRIED))


def try_to_start(engine: Engine, want: Want, own: Sequence[Task] = ()) -> Obstacle | None:
    """What quota or the nodes have against starting now. Room held for `own` counts as free."""
    ledger = engine.ledger
    ledger.see_as(min(task.pod.priority for task in want.tasks))
    try:
        with ledger.undo.trial():
            for task in own or want.tasks:
                if task.hold is not None:
                    ledger.set_hold(task, None)
                    ledger.charge(task, False)
            if blocked := engine.preemption.blocked(want.tasks[: want.count]):
                return _over_quota(blocked, want.count)
            if engine.planner.plan(want, {}).stuck is None:
                return None
            return _no_room(engine, want)
    except (PluginError, ValueError) as error:
        return Obstacle(Cause("error", str(error)))


def _behind_reservations(engine: Engine, want: Want, found: Obstacle) -> Obstacle:
    """A tally of full nodes would mislead if they are idle, and only kept for others."""
    own = want.tasks[0].unit
    others = [t for t, hold in engine.ledger.holders() if hold.reservation and t.unit is not own]
    if found.cause.kind not in ("nodes", "gang") or not others:
        return found
    if try_to_start(engine, want, own=[*want.tasks, *others]) is not None:
        return found
    first, *rest = dict.fromkeys(f"gang {t.gang.name}" if t.gang else t.pod.key for t in others)
    more = f" and {len(rest):,} more" if rest else ""
    cause = Cause("order", f"there is room for it, but that is reserved for {first}{more}")
    return Obstacle(cause, None, found.proposals)


def _held_back(engine: Engine, task: Task, waiting: Waiting) -> Obstacle | None:
    """The obstacles that come before any attempt."""
    if waiting.kind == "gate":
        gated = bool(task.pod.spec.scheduling_gates)
        proposals = [(Remove("spec.schedulingGates"),)] if gated else []
        return Obstacle(Cause("gate", waiting.message), None, proposals)
    if waiting.kind == "rejected":
        kind: CauseKind = "acl" if _DENIED_QUEUE.search(waiting.message) else "placement"
        ways = [(each,) for each in _ways_in(engine, task, waiting.message)]
        return Obstacle(Cause(kind, waiting.message), None, ways)
    if waiting.kind == "error":
        return Obstacle(Cause("error", waiting.message))
    gang = task.gang
    if gang is None or gang.want.count:
        return None
    if waiting.kind == "quota" and waiting.blocked and not (gang.started or gang.loose):
        return _over_quota(waiting.blocked, gang.spec.min_members if gang.spec else 1)
    if waiting.kind != "gang":
        return None
    members = sum(not each.leaving for each in gang.members)
    short = gang.ref.kind is not None and gang.spec is not None and members < gang.spec.min_members
    lower = [(SetMinMember(gang.ref.object_key, members),)] if short else []
    return Obstacle(Cause("gang", waiting.message), None, lower)


def _ways_in(engine: Engine, task: Task, message: str) -> Iterator[Change]:
    user = user_of(task.pod)
    if denied := _DENIED_QUEUE.search(message):
        yield GrantAccess(denied[1], user.name)
    for queue in engine.tree.root.walk() if engine.tree else ():
        if queue.is_leaf and not queue.draining and queue.path != RECOVERY and queue.admits(user):
            yield UseQueue(queue.path)


def _over_quota(blocked: Blocked, pods: int) -> Obstacle:
    if blocked.kind == "order":
        return Obstacle(Cause("order", blocked.message))
    name = blocked.resource
    enough = format_amount(name, blocked.used + blocked.needed)
    proposals: list[tuple[Change, ...]] = []
    if name not in (APPLICATIONS, "pods"):
        each = (blocked.limit - blocked.used) // pods
        proposals += [
            (smaller,) for smaller in Request.if_useful(name, blocked.needed // pods, each)
        ]
    proposals.append((RaiseLimit(blocked.queue.path, blocked.kind, blocked.name, name, enough),))
    message = f"{blocked.message}; in use: {format_amount(name, blocked.used)}"
    return Obstacle(Cause("quota", message), None, proposals)


def _no_room(engine: Engine, want: Want) -> Obstacle:
    found = survey(engine, want)
    kind: CauseKind = "nodes"
    message = found.message
    gang = want.tasks[0].gang
    if gang is not None and want.count > 1 and not (gang.started or gang.loose):
        kind = "gang"
        topology = gang.spec.required_topology if gang.spec else ""
        room = f"there is room for {found.fitting}" if found.fitting else message
        if found.fitting >= want.count:
            room = f"no one {topology} has room for them" if topology else "no arrangement fits"
        message = f"gang {gang.name} needs {want.count} pods at once, and {room}"
    for plugin in found.plugins:
        kind = next((k for name, k in _KIND_OF_PLUGIN.items() if plugin.startswith(name)), kind)
    return Obstacle(Cause(kind, message), found.nearest, found.proposals)
