"""Changes that answer the details of a cause. `nearest` has those that answer a node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from moorage.engine import details
from moorage.engine.causes import Cause, NoRoom, OverQuota, QuotaReserved
from moorage.engine.view import Gang, Task, View, Want
from moorage.explain.changes import (
    Annotate,
    Change,
    LimitApplications,
    LimitTime,
    OwnApplication,
    RaiseGuarantee,
    RaiseLimit,
    RelaxTopology,
    Request,
    Select,
    SetMinMember,
    UsePriority,
    UseQueue,
)
from moorage.explain.selecting import job_name
from moorage.jobs.conventions.yunikorn_placeholders import TASK_GROUP_NAME
from moorage.jobs.model import INTERRUPTIBLE
from moorage.jobs.terms import HIGHEST_PRIORITY
from moorage.objects.kinds import PriorityClass
from moorage.objects.node import HOSTNAME
from moorage.objects.quantity import format_amount
from moorage.objects.resources import total_of
from moorage.objects.size import accelerator_unit
from moorage.queues import Blocked, Queue
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.flavors import plain

_MOST_CLASSES = 3
_LIMIT_STEP_SECONDS = 300


def corrections(view: View, want: Want, cause: Cause) -> Iterator[Change]:
    """Of what looks like a mistake in the job or its queue. These go before all others."""
    for detail in cause.details:
        match detail:
            case details.NoSuchLabel() if detail.value:
                yield from _labels_meant(view, detail)
            case details.NoSuchTaskGroup():
                for name in get_close_matches(detail.name, detail.declared, 1, 0):
                    yield Annotate(TASK_GROUP_NAME, name)
            case details.OtherQueue():
                yield from _queue_meant(view, want.tasks[0], detail)
            case details.GangTooLarge():
                yield from _smaller_gang(view, want, detail)
            case details.OnlyDrivers() if isinstance(cause, OverQuota):
                yield _fewer_drivers(want.tasks[0], cause.blocked)


def ways_past_others(view: View, want: Want, cause: Cause) -> Iterator[Change]:
    """Each must start the job by itself, or it is of no use."""
    lead = want.tasks[0]
    reserved = isinstance(cause, QuotaReserved) or (
        isinstance(cause, NoRoom) and cause.reserved_for
    )
    if reserved and not lead.interruptible:
        yield Annotate(INTERRUPTIBLE, "true")
    for detail in cause.details:
        match detail:
            case details.BeyondGuarantee() if view.tree:
                yield from _guarantee(
                    view.tree.queues[detail.queue], detail.resource, detail.needed
                )
            case details.NoGuarantee() if lead.ask:
                needs = total_of(task.pod.requests for task in want.cheapest())
                name = next(filter(accelerator_unit, needs), "cpu")
                yield from _guarantee(lead.ask.application.queue, name, needs.get(name, 0))
            case details.Outranked() | details.OwnQueue():
                yield from _higher_priorities(view, lead)
            case details.ClosedByWindow() if not lead.is_service:
                yield from _limits_before_windows(view, want)


def within_quota(blocked: Blocked, pods: int) -> Iterator[Change]:
    name = blocked.resource
    if name not in (APPLICATIONS, "pods"):
        room = blocked.limit - (0 if blocked.never else blocked.used)
        yield from Request.if_useful(plain(name), blocked.needed // pods, room // pods, pods)
    # What other queues never lend comes on top.
    most = blocked.account.max.get(name, blocked.limit) if blocked.account else blocked.limit
    enough = format_amount(plain(name), most - blocked.limit + blocked.used + blocked.needed)
    if blocked.queue.parent is not None or blocked.kind != "queue" or name == APPLICATIONS:
        yield RaiseLimit(blocked.queue.path, blocked.kind, blocked.name, name, enough)  # type: ignore[arg-type]


def _labels_meant(view: View, label: details.NoSuchLabel) -> Iterator[Change]:
    if label.values:
        yield Select(label.key, get_close_matches(label.value, label.values, 1, 0)[0], label.key)
        return
    keys = {
        key for node in view.nodes for key, value in node.labels.items() if value == label.value
    }
    for key in get_close_matches(label.key, sorted(keys), 1):
        yield Select(key, label.value, label.key)


def _queue_meant(view: View, task: Task, other: details.OtherQueue) -> Iterator[Change]:
    assert view.tree is not None
    if other.why == details.OtherQueue.BY_APPLICATION:
        yield OwnApplication(task.pod.controller.name if task.pod.controller else task.pod.name)
    elif other.why == details.OtherQueue.MISSING:
        leaves = {q.path.removeprefix("root."): q for q in view.tree.root.walk() if q.is_leaf}
        for name in get_close_matches(other.named.lower().removeprefix("root."), leaves, 1):
            yield UseQueue(leaves[name].path)


def _smaller_gang(view: View, want: Want, large: details.GangTooLarge) -> Iterator[Change]:
    gang = want.tasks[0].gang
    if gang is None or gang.spec is None:
        return
    if large.topology:
        yield RelaxTopology(gang.name, large.topology, _next_level(view, large.topology))
    if has_minimum(gang) and large.pods == want.count <= 2 * large.most and not want.parts:
        least = gang.spec.min_members - want.count + large.most
        yield SetMinMember(f"{gang.ref.namespace}/{gang.ref.name}", least)


def has_minimum(gang: Gang) -> bool:
    """Whether a group object gives it."""
    return gang.ref.convention.kind is not None and not gang.ref.convention.derived


def _next_level(view: View, key: str) -> str:
    """The finest node label whose domains each hold whole domains of this one, and more."""
    domains: dict[str, dict[str, str]] = {}
    for node in view.nodes:
        if (value := node.labels.get(key)) is not None:
            shared = domains.setdefault(value, dict(node.labels))
            for other in [each for each in shared if node.labels.get(each) != shared[each]]:
                del shared[other]
    labelled = Counter(other for shared in domains.values() for other in shared)
    widths = {
        other: len({shared[other] for shared in domains.values()})
        for other, count in labelled.items()
        if count == len(domains) and other != HOSTNAME
    }
    levels = [other for other, width in widths.items() if 1 < width < len(domains)]
    return max(levels, key=widths.__getitem__, default="")


def _fewer_drivers(task: Task, blocked: Blocked) -> Change:
    """As many applications as could run whole, if they were as large as this one."""
    assert task.ask is not None
    own = task.ask.application
    whole = sum(ask.resources.get(blocked.resource, 0) for ask in own.asks)
    most = max(blocked.limit // whole, 1)
    running = (
        a for queue in blocked.queue.walk() for a in queue.applications.values() if a.charged
    )
    others = sorted((each for each in running if each is not own), key=lambda each: each.submitted)
    stopped = (ask.owner for each in others[most - 1 :] for ask in each.asks)
    jobs = tuple(dict.fromkeys(job_name(each.pod, each) for each in stopped))
    return LimitApplications(blocked.queue.path, most, jobs)


def _guarantee(queue: Queue, name: str, needed: int) -> Iterator[Change]:
    """Only if the queues would still be valid."""
    to, parent = queue.staying(name) + needed, queue.parent
    if queue.spec is None or parent is None or not needed:
        return
    siblings = sum(
        each.guaranteed.get(name, 0) for each in parent.children.values() if each is not queue
    )
    bounds = (
        each.get(name, to + siblings) for q in parent.lineage for each in (q.guaranteed, q.max)
    )
    if to <= queue.max.get(name, to) and to + siblings <= min(bounds):
        yield RaiseGuarantee(queue.path, name, format_amount(plain(name), to))


def _limits_before_windows(view: View, want: Want) -> Iterator[Change]:
    """Before the last window, then before them all. Each leaves time to submit the job again."""
    stop = view.now + max(task.grace for task in want.tasks)
    steps = {
        (each.start - stop) // _LIMIT_STEP_SECONDS - 1
        for each in view.windows.values()
        if each.start > stop
    }
    if steps := {each for each in steps if each > 0}:
        for each in dict.fromkeys((max(steps), min(steps))):
            yield LimitTime(int(each) * _LIMIT_STEP_SECONDS)


def _higher_priorities(view: View, task: Task) -> Sequence[Change]:
    if task.terms.priority is not None:  # its group's counts
        return []
    classes = [
        each
        for each in view.all_of(PriorityClass)
        if task.priority < each.value <= HIGHEST_PRIORITY and each.preemption_policy != "Never"
    ]
    classes.sort(key=lambda each: (each.value, each.name))
    return [UsePriority(each.name, each.value) for each in classes[:_MOST_CLASSES]]
