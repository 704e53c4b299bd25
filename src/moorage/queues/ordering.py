"""Whose turn it is. Each queue ranks its children or applications, each application its asks.

An allocation changes the rank of one application and of the queues above it, and of nothing
else, so only that path is ranked again.
"""

import math
from collections.abc import Hashable, Iterable
from typing import Any

from moorage.objects.resources import Resources
from moorage.queues.accounts import Blocked
from moorage.queues.meter import Meter
from moorage.queues.model import Application, Ask, Bucket, Queue
from moorage.queues.ranking import Rank, Ranking
from moorage.queues.run_times import owner_of

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def turn_of(ask: Ask) -> Rank:
    """Its application's place in the leaf, if this ask were its next."""
    return _with_share(application_rank(ask.application, ask), ask.application)


def _with_share(rank: Rank, application: Application) -> Rank:
    if (share := application.share) is None:
        return rank
    if application.queue.properties.sort_by_priority:
        return rank[0], share.rank, *rank[1:]
    return share.rank, *rank


class ByUser(Ranking[Any]):
    """A leaf's applications by user, so that a change in a user's past use moves one entry."""

    __slots__ = ("groups",)

    def __init__(self) -> None:
        super().__init__()
        self.groups: dict[Meter | None, Ranking[Application]] = {}

    def put(self, item: Application, rank: Rank) -> None:
        if item.share not in self.groups:
            self.groups[item.share] = Ranking()
        self.groups[item.share].put(item, rank)
        self._move(item.share)

    def discard(self, item: Application) -> None:
        if item.share in self.groups:
            self.groups[item.share].discard(item)
            self._move(item.share)

    def first(self) -> Application:
        return self.groups[super().first()].first()

    def _move(self, share: Meter | None) -> None:
        if (group := self.groups[share]).ranks:
            super().put(share, _with_share(group.ranks[first := group.first()], first))
        else:
            del self.groups[share]
            super().discard(share)


def heads(leaf: Queue) -> list[Application]:
    """Ranking these again brings the leaf up to date with past use."""
    if isinstance(leaf.offered, ByUser):
        return [group.first() for group in leaf.offered.groups.values()]
    return [leaf.offered.first()] if leaf.offered.ranks else []


def application_rank(application: Application, ask: Ask | None = None) -> Rank:
    """Leaves out its user's past use. `shortest-first` ranks jobs, so it goes by the next `ask`."""
    queue = application.queue
    properties = queue.properties
    if properties.shortest_first and ask is not None:
        return ask.rank
    priority = -(application.priority or 0)
    if properties.fair and not properties.strict_fifo:
        usage = _shares(application.used, queue.denominators)
        usage.sort(reverse=True)
        if properties.sort_by_priority:
            return priority, usage, application.submitted, application.serial
        return usage, priority, application.submitted, application.serial
    if properties.sort_by_priority:
        return priority, application.submitted, application.serial
    return application.submitted, priority, application.serial


def _shares(used: Resources, denominators: Resources) -> list[float]:
    return [
        amount / whole if (whole := denominators[name]) else 1.0
        for name, amount in used.items()
        if amount and name in denominators
    ]


def _within_guarantee(queue: Queue, ask: Ask) -> bool:
    within = False
    for name, guaranteed in queue.guaranteed.items():
        if needed := ask.job_requests.get(name) or ask.resources.get(name):
            if queue.staying(name) + needed > guaranteed:
                return False
            within = True
    return within


def queue_rank(queue: Queue, parent: Queue, ask: Ask, entitled: bool) -> Rank:
    """`ask` is the queue's next, and `entitled` if a guarantee here or below covers it.

    Those go before borrowers, which would otherwise start only to be evicted for them.
    """
    share = 0.0
    denominators = queue.denominators
    for name, amount in queue.account.used.items():
        if amount and (whole := denominators.get(name)) is not None:
            part = amount / whole if whole else 1.0
            if part > share:
                share = part
    share /= queue.properties.weight
    priority, past = -_priority_of_turn(queue, parent, ask, entitled), past_use(queue)
    if parent.properties.sort_by_priority:
        return priority, not entitled, past, share, -queue.pending, ask.created, queue.serial
    return not entitled, past, share, priority, -queue.pending, ask.created, queue.serial


def _priority_of_turn(queue: Queue, parent: Queue, ask: Ask, entitled: bool) -> int:
    """That of its highest pending pod. A borrower has only its own, by which it is reclaimed."""
    highest, own = queue.priority or 0, ask.priority
    if entitled:
        return highest
    for each in ask.application.queue.lineage[: -len(parent.lineage)]:
        own = priority_outside(each, own)
    lends = own < highest and any(child.guaranteed for child in parent.children.values())
    return own if lends else highest


def past_use(queue: Queue) -> float:
    """Over its weight, as a rank among its siblings. All are equal if they keep no memory."""
    return queue.meter.rank - math.log2(queue.properties.weight) if queue.meter else 0.0


def used_less(one: Queue, other: Queue) -> bool:
    """Whether past use puts one leaf before another, where their ways from the root part."""
    for own, theirs in zip(reversed(one.lineage), reversed(other.lineage), strict=False):
        if own is not theirs:
            favoured = theirs.properties.priority_offset > own.properties.priority_offset
            return not favoured and past_use(own) < past_use(theirs)
    return False


def first_in_turn(asks: Iterable[Ask], top: Queue) -> tuple[Ask, bool]:
    """Which of these would be next under `top`, and whether a guarantee below covers it."""
    if top.is_leaf:
        return min(asks, key=lambda ask: (turn_of(ask), ask.rank)), False
    by_child: dict[Queue, list[Ask]] = {}
    for ask in asks:
        by_child.setdefault(ask.application.queue.lineage[-len(top.lineage) - 1], []).append(ask)
    ranked = {}
    for child, own in by_child.items():
        ask, entitled = first_in_turn(own, child)
        entitled = entitled or _within_guarantee(child, ask)
        ranked[queue_rank(child, top, ask, entitled)] = ask, entitled
    return ranked[min(ranked)]


def find_denominators(queue: Queue, capacity: Resources) -> None:
    denominators = dict(capacity)
    for ancestor in reversed(queue.lineage):
        denominators.update(ancestor.max)
    denominators.update(queue.guaranteed)
    queue.denominators = denominators


def rerank(application: Application) -> None:
    """Bring the application and the queues above it to their present places."""
    queue = application.queue
    if application.offered.ranks:
        if application.share is not None and not isinstance(queue.offered, ByUser):
            queue.offered = ByUser()
        queue.offered.put(application, application_rank(application, application.offered.first()))
    else:
        queue.offered.discard(application)
    for bucket in application.buckets:
        rerank_in(bucket, application)
    while parent := queue.parent:
        if queue.offered.ranks:
            first = queue.offered.first()
            if not queue.is_leaf:
                ask, entitled = first.head
            elif first.offered.ranks:
                ask, entitled = first.offered.first(), False
            else:
                return  # that application has changed too, and will finish this
            entitled = entitled or _within_guarantee(queue, ask)
            queue.head = ask, entitled
            parent.offered.put(queue, queue_rank(queue, parent, ask, entitled))
        else:
            parent.offered.discard(queue)
        queue = parent


def rerank_in(bucket: Bucket, application: Application) -> None:
    first = application.buckets[bucket].first()
    bucket.applications.put(application, application_rank(application, first))


def set_pending(ask: Ask, pending: bool) -> None:
    if pending == ask.pending:
        return
    ask.pending = pending
    application = ask.application
    size = sum(ask.resources.values())
    for queue in application.queue.lineage:
        queue.pending += size if pending else -size
    counts, priority = application.priorities, ask.priority
    count = counts.get(priority, 0) + (1 if pending else -1)
    if count:
        counts[priority] = count
    else:
        del counts[priority]
    if count == (1 if pending else 0):
        before, application.priority = application.priority, max(counts) if counts else None
        pass_priority_up(application.queue, before, application.priority)


def pass_priority_up(leaf: Queue, before: int | None, after: int | None) -> None:
    """One of the leaf's applications has changed its priority."""
    for queue in leaf.lineage:
        if before == after:
            return
        counts = queue.priorities
        if before is not None:
            counts[before] -= 1
            if not counts[before]:
                del counts[before]
        if after is not None:
            counts[after] = counts.get(after, 0) + 1
        before = queue.priority
        after = queue.priority = priority_outside(queue, max(counts)) if counts else None


def priority_outside(queue: Queue, priority: int) -> int:
    """What a priority inside the queue counts as among the queue's siblings."""
    offset = queue.properties.priority_offset
    if queue.properties.priority_fence:
        return offset
    return max(_LOWEST, min(priority + offset, _HIGHEST)) if offset else priority


def update_line(ask: Ask) -> None:
    """Note whether the ask holds back later applications. Only strict FIFO asks about that."""
    application = ask.application
    queue = application.queue
    in_line = queue.properties.strict_fifo and ask.pending and not (ask.hopeless or ask.out_of_line)
    application.in_line += in_line - ask.in_line
    ask.in_line = in_line
    if application.in_line:
        queue.line.put(application, application_rank(application))
    else:
        queue.line.discard(application)


def find_earlier(application: Application, asks: tuple[Ask, ...]) -> Blocked | None:
    """Under strict FIFO, the application that must start before this one."""
    line = application.queue.line
    if not line.ranks or asks[0].pinned or asks[0].admitted or asks[0].pod.critical:
        return None
    first = line.first()
    if line.ranks[first] >= application_rank(application):
        return None
    if any(ask.application is first for ask in asks):
        return None
    return Blocked("order", first.id, application.queue, asks=asks)


def peers(ask: Ask, size: int) -> Hashable:
    """Equal for asks under the same bounds whose order cannot change. `size` is its job's."""
    application = ask.application
    properties = application.queue.properties
    line: Hashable = application.queue
    if properties.shortest_first:  # one owner's jobs of one size are expected to take as long
        line = line, application.namespace, owner_of(ask.pod)
    elif properties.fair and len(application.asks) > size:
        line = application  # whose rank moves as its other pods start and end
    billing = ask.admitted, ask.classes, ask.terms.preemption_delay, *ask.claimed.items()
    return line, application.bounded, ask.pinned, application.share, billing


def turn_among_peers(ask: Ask) -> Rank:
    """Leaves out what peers have in common, since that changes while they wait."""
    if ask.application.queue.properties.shortest_first:
        return (), (ask.rank[0], ask.created, ask.rank[-1])
    return application_rank(ask.application), ask.rank
