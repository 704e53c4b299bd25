"""Who may take whose room. These are questions only; the engine tries and evicts."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from moorage.jobs.terms import HIGHEST_PRIORITY
from moorage.objects.resources import Resources, total_of
from moorage.objects.size import is_extended
from moorage.queues.accounts import demand_of
from moorage.queues.flavors import plain
from moorage.queues.model import Ask, Queue
from moorage.queues.ordering import priority_outside
from moorage.queues.resources import show

_ONE_NODE = "it belongs to a DaemonSet, and can run on no other node"


def _can_be_victim(ask: Ask) -> bool:
    return ask.charged and not (ask.preempted or ask.pinned or ask.pod.terminating)


@dataclass(slots=True)
class Claim:
    """The right of some asks to other pods' room."""

    due: float
    """The time from which it may be used."""
    reason: str
    """Why a victim has to go, for its Event."""
    leaves: dict[Queue, float] = field(default_factory=dict)
    """The leaves that victims may come from, each with the highest priority that one may have."""
    guards: dict[Queue, tuple[Queue, ...]] = field(default_factory=dict)
    """For each of those leaves, the queues whose guarantees protect its pods from this claim."""
    promised: Collection[str] = ()
    """The resources that the asks need, and that are guaranteed to them."""
    spares_opted_out: bool = False
    """Whether opting out of preemption is a veto, and not just a place at the back of the line."""
    widens: tuple[Queue, Callable[[], bool]] | None = None
    """The asks' own queue whose use limits the claim, and a test of whether it has ceased to."""
    charged_as: Collection[str] = ()
    """The names that the asks are charged under."""

    def as_charged(self, lacking: Collection[str]) -> list[str]:
        """These resources under their plain names, and under those of the asks' flavours."""
        names = set(map(plain, lacking))
        return sorted({*names, *(name for name in self.charged_as if plain(name) in names)})

    def borrows_more(self, queue: Queue, lacking: Collection[str]) -> Callable[[], bool]:
        """A test of whether another queue has more to give up than it has now."""
        names = {*lacking, *self.promised}
        marks = [(name, max(queue.staying(name), queue.guaranteed.get(name, 0))) for name in names]
        return lambda: any(queue.staying(name) > mark for name, mark in marks)

    def can_spare(
        self, queue: Queue, lost: Resources, last: Resources, lacking: Collection[str]
    ) -> bool:
        """Whether a queue is borrowing until the last of its victims goes.

        `last` is the largest part of `lost` that can only go whole. A guarantee is judged in what
        the asker lacks, so one of CPUs shields no GPUs. Of cpu and memory, borrowing either is
        enough: every pod holds both, so one generous figure would otherwise shield the other.
        """

        def borrows(name: str) -> bool:
            before_last = queue.staying(name) - lost[name] + last[name]
            return before_last > queue.guaranteed.get(name, 0)

        covered = [name for name in lacking if name in queue.guaranteed and lost.get(name)]
        if not all(borrows(name) for name in covered if is_extended(name)):
            return False
        # A right in one resource must not reach a queue for using another that nobody guarantees.
        owed = [name for name in self.promised if name in lacking] or self.promised
        judged = [*covered, *(name for name in owed if lost.get(name))]
        return not judged or any(map(borrows, judged))


def _keeps_guarantee(queue: Queue, lost: Resources, judged: Collection[str]) -> bool:
    return all(
        queue.staying(name) - lost[name] >= queue.guaranteed[name]
        for name in judged
        if name in lost and name in queue.guaranteed
    )


def _due(asks: Sequence[Ask]) -> float:
    return min(ask.created for ask in asks) + asks[0].preemption_delay


def _may_preempt(asks: Sequence[Ask]) -> bool:
    return all(ask.may_preempt and not (ask.pinned or ask.admitted) for ask in asks)


def guarantor(asks: Sequence[Ask], to_come: Resources) -> Queue | None:
    """The nearest queue that guarantees what these asks need, if they stay within that."""
    guaranteed = [queue for queue in asks[0].application.queue.lineage if queue.guaranteed]
    if not guaranteed:
        return None
    # Those for which room is held are charged already.
    nearest, more = None, total_of([demand_of(asks), to_come])
    for name in dict.fromkeys([*(name for ask in asks for name in ask.resources), *to_come]):
        if queue := next((each for each in guaranteed if name in each.guaranteed), None):
            if queue.staying(name) + more.get(name, 0) > queue.guaranteed[name]:
                return None
            nearest = queue if nearest is None or nearest in queue.lineage else nearest
    return nearest


def reclaim(asks: Sequence[Ask], to_come: Resources) -> Claim | None:
    """The claim of asks within their queue's guarantee on queues that are beyond theirs."""
    leaf = asks[0].application.queue
    if not any(queue.guaranteed for queue in leaf.lineage) or not _may_preempt(asks):
        return None
    demand = total_of([demand_of(asks), to_come])
    claim = Claim(_due(asks), "", charged_as=demand)
    priority = min(ask.priority for ask in asks)
    judged: list[str] = []
    claim.promised = judged
    for queue in leaf.lineage:
        # A guarantee counts against the queues outside it, and the nearest one for a resource
        # decides. Otherwise two siblings under one guarantee would evict each other for ever.
        names = [name for name in queue.guaranteed if name in demand and name not in judged]
        if queue.parent is None or queue.properties.preemption_policy == "fence":
            break
        if not (fits := partial(_stays_within, queue, names, demand))():
            claim.widens = queue, fits
            break
        if names and not judged:
            claim.reason = f"queue {queue.path} is reclaiming its guaranteed resources"
        judged += names
        priority = priority_outside(queue, priority)
        for sibling in queue.parent.children.values() if judged else ():
            if sibling is not queue:
                _reach_into(claim, sibling, priority + leaf.properties.reclaims_up_to, ())
    return claim


def _stays_within(queue: Queue, names: Sequence[str], demand: Resources) -> bool:
    for name in names:
        if queue.staying(name) + demand[name] > queue.guaranteed[name]:
            return False
    used = queue.used
    return all(used.get(n, 0) + demand[n] <= most for n, most in queue.max.items() if n in demand)


def _reach_into(claim: Claim, queue: Queue, priority: float, guards: tuple[Queue, ...]) -> None:
    properties = queue.properties
    if not properties.reclaimable:
        return
    if not properties.priority_fence:
        priority -= properties.priority_offset
    elif properties.priority_offset > priority:
        return
    else:
        priority = math.inf
    if queue.guaranteed:
        guards = (*guards, queue)
    for child in queue.children.values():
        _reach_into(claim, child, priority, guards)
    if queue.is_leaf and properties.preemption_policy != "disabled":
        claim.leaves[queue] = min(priority, HIGHEST_PRIORITY)  # above are the critical and marked
        claim.guards[queue] = guards


def system_room_on_node(ask: Ask) -> Claim:
    """The claim of a system DaemonSet, which passes guarantees and fences."""
    leaves = (queue for queue in ask.application.queue.lineage[-1].walk() if queue.is_leaf)
    return Claim(-math.inf, _ONE_NODE, dict.fromkeys(leaves, ask.priority))


def room_on_node(ask: Ask) -> Claim:
    """The claim of a tenant's DaemonSet. It needs no guarantee of its own, and passes nobody's."""
    leaf, priority = ask.application.queue, ask.priority
    claim = Claim(-math.inf, _ONE_NODE, spares_opted_out=True)
    if leaf.properties.preemption_policy != "disabled":
        claim.leaves[leaf] = priority
    for queue in leaf.lineage:
        if queue.parent is None or queue.properties.preemption_policy == "fence":
            break
        priority = priority_outside(queue, priority)
        for sibling in queue.parent.children.values():
            if sibling is not queue:
                _reach_into(claim, sibling, priority, ())
    return claim


def outrank(asks: Sequence[Ask]) -> Claim | None:
    """The claim of asks on pods of lower priority in their own leaf, if the leaf opted in."""
    leaf = asks[0].application.queue
    properties = leaf.properties
    if properties.outranks_all and _may_preempt(asks):
        priority = min(ask.priority for ask in asks)
        leaves = dict.fromkeys((q for q in leaf.lineage[-1].walk() if q.is_leaf), priority - 1.0)
        return Claim(-math.inf, f"it has a higher priority ({priority})", leaves)
    if not properties.priority_preemption or properties.preemption_policy == "disabled":
        return None
    if not _may_preempt(asks):
        return None
    priority = min(ask.priority for ask in asks)
    reason = f"it has a higher priority ({priority}) in queue {leaf.path}"
    return Claim(_due(asks), reason, {leaf: priority - 1})


class Excess:
    """One leaf's part of what a queue uses beyond its maximum."""

    def __init__(self, queue: Queue, leaf: Queue, amounts: Resources) -> None:
        self.queue = queue
        self.leaf = leaf
        self.amounts = amounts
        self._floor = {name: leaf.staying(name) - amount for name, amount in amounts.items()}

    @property
    def reason(self) -> str:
        bounds = ", ".join(f"{show(name, self.queue.max[name])} {name}" for name in self.amounts)
        return f"queue {self.queue.path} is over its maximum of {bounds}"

    def candidates(self, now: float) -> list[Ask]:
        """The leaf's pods that may be evicted."""
        return [
            ask
            for application in self.leaf.applications.values()
            for ask in application.asks
            if _can_be_victim(ask) and ask.protected_until <= now
        ]

    def may_take(self, victims: Sequence[Ask]) -> bool:
        """Whether these pods, still charged, are no more than what remains to be freed.

        A leaf's last victim may overshoot its part, or no pod might be small enough for any leaf.
        """
        lost = total_of(ask.resources for ask in victims if ask.charged and not ask.preempted)
        leaf, queue = self.leaf, self.queue
        excess = excess_of(queue)
        owed = [name for name, floor in self._floor.items() if leaf.staying(name) > floor]
        return (
            any(name in lost and name in excess for name in owed)
            and all(lost.get(name, 0) <= amount for name, amount in excess.items())
            and all(
                _keeps_guarantee(each, lost, excess)
                for each in leaf.lineage
                if queue in each.lineage
            )
        )


def excess_of(queue: Queue) -> dict[str, int]:
    over = ((name, queue.staying(name) - most) for name, most in queue.max.items())
    return {name: amount for name, amount in over if amount > 0}


def divide_excess(queue: Queue) -> list[Excess]:
    return [Excess(queue, leaf, amounts) for leaf, amounts in _divide(queue, excess_of(queue))]


def _divide(queue: Queue, amounts: Resources) -> Iterator[tuple[Queue, Resources]]:
    """Share out `amounts` among the leaves, in proportion to use above guarantee."""
    if not amounts:
        return
    if queue.is_leaf:
        if queue.properties.preemption_policy != "disabled":
            yield queue, amounts
        return
    parts: dict[Queue, dict[str, int]] = {child: {} for child in queue.children.values()}
    for name, amount in amounts.items():
        above = {
            child: max(0, child.staying(name) - child.guaranteed.get(name, 0)) for child in parts
        }
        total = sum(above.values())
        for child, own in above.items():
            if own:
                # Rounded up, or one GPU too many, spread over two children, would never be freed.
                parts[child][name] = min(own, -(-amount * own // total))
    for child, part in parts.items():
        yield from _divide(child, part)
