"""Who may take whose room. These are questions only; the engine tries and evicts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from moorage.objects.size import is_extended
from moorage.queues.accounts import demand_of
from moorage.queues.model import Ask, Queue
from moorage.queues.ordering import priority_outside
from moorage.queues.ranking import Rank
from moorage.queues.resources import Resources, show, total_of


def _reclaim_order(ask: Ask) -> Rank:
    """Lowest first: pods that allow it, then those that did not start their job, then the new."""
    return not ask.preemptible, ask.is_originator, -ask.created, -ask.rank[-1]


def _excess_order(ask: Ask) -> Rank:
    return not ask.preemptible, ask.is_originator, ask.priority, -ask.created, -ask.rank[-1]


def _can_be_victim(ask: Ask) -> bool:
    return ask.charged and not (ask.preempted or ask.pinned or ask.pod.terminating)


def _asks_in(leaves: Iterable[Queue]) -> Iterator[Ask]:
    for leaf in leaves:
        for application in leaf.applications.values():
            if application.charged:
                yield from application.asks


@dataclass(slots=True)
class Claim:
    """The right of some asks to other pods' room."""

    due: float
    """The time from which it may be used."""
    reason: str
    """Why a victim has to go, for its Event."""
    demand: Resources
    leaves: dict[Queue, float] = field(default_factory=dict)
    """The leaves that victims may come from, each with the highest priority that one may have."""
    guards: dict[Queue, tuple[Queue, ...]] = field(default_factory=dict)
    """For each of those leaves, the queues whose guarantees protect its pods from this claim."""
    spares_opted_out: bool = False
    """Whether opting out of preemption is a veto, and not just a place at the back of the line."""

    def _reaches(self, ask: Ask) -> bool:
        highest = self.leaves.get(ask.application.queue, -math.inf)
        if self.spares_opted_out and not ask.preemptible:
            return False
        return ask.priority <= highest and _can_be_victim(ask)

    def eligible(self, ask: Ask, now: float) -> bool:
        """Whether the pod may be a victim at all. `may_take` has the last word."""
        return self._reaches(ask) and ask.protected_until <= now

    def candidates(self, now: float) -> list[Ask]:
        """Every eligible pod, in the order in which to take them."""
        found = [ask for ask in _asks_in(self.leaves) if self.eligible(ask, now)]
        return sorted(found, key=_reclaim_order)

    def next_eligible(self, now: float) -> float | None:
        """When the next pod's minimum run time ends, if any is protected only by that."""
        leaves = (leaf for leaf in self.leaves if leaf.properties.min_run_time)
        ends = (ask.protected_until for ask in _asks_in(leaves) if self._reaches(ask))
        return min((end for end in ends if end > now), default=None)

    def may_take(self, victims: Sequence[Ask]) -> bool:
        """Whether these pods, still charged, can go together without breaking a guarantee."""
        losses: dict[Queue, list[Resources]] = {}
        for victim in victims:
            if victim.charged and not victim.preempted:
                for queue in self.guards.get(victim.application.queue, ()):
                    losses.setdefault(queue, []).append(victim.resources)
        return all(self._can_spare(queue, total_of(lost)) for queue, lost in losses.items())

    def _can_spare(self, queue: Queue, lost: Resources) -> bool:
        guaranteed = [name for name in queue.guaranteed if name in lost]
        return not guaranteed or (
            _keeps_guarantee(queue, lost)
            and any(
                name in self.demand and queue.staying(name) > queue.guaranteed[name]
                for name in guaranteed
            )
        )


def _keeps_guarantee(queue: Queue, lost: Resources) -> bool:
    """Losing this takes the queue below its guarantee in nothing.

    Cpu or memory of which it already uses less than its guarantee does not count. Every pod holds
    both, so one generous figure would otherwise shield any amount of borrowing of the other.
    """
    for name, guaranteed in queue.guaranteed.items():
        staying = queue.staying(name)
        below = name in lost and staying - lost[name] < guaranteed
        if below and (staying >= guaranteed or is_extended(name)):
            return False
    return True


def _due(asks: Sequence[Ask]) -> float:
    return min(ask.created for ask in asks) + asks[0].application.queue.properties.preemption_delay


def _may_preempt(asks: Sequence[Ask]) -> bool:
    return all(ask.may_preempt and not ask.pinned for ask in asks)


def guarantor(asks: Sequence[Ask]) -> Queue | None:
    """The nearest queue that guarantees what these asks need, if they stay within that."""
    guaranteed = [queue for queue in asks[0].application.queue.lineage if queue.guaranteed]
    nearest = None
    for name, amount in demand_of(asks).items() if guaranteed else ():
        if queue := next((each for each in guaranteed if name in each.guaranteed), None):
            if queue.staying(name) + amount > queue.guaranteed[name]:
                return None
            nearest = queue if nearest is None or nearest in queue.lineage else nearest
    return nearest


def reclaim(asks: Sequence[Ask]) -> Claim | None:
    """The claim of asks within their queue's guarantee on queues that are beyond theirs."""
    leaf = asks[0].application.queue
    if not any(queue.guaranteed for queue in leaf.lineage) or not _may_preempt(asks):
        return None
    demand = demand_of(asks)
    claim = Claim(_due(asks), "", demand)
    priority = min(ask.priority for ask in asks)
    judged: set[str] = set()
    for queue in leaf.lineage:
        # A guarantee counts against the queues outside it, and the nearest one for a resource
        # decides. Otherwise two siblings under one guarantee would evict each other for ever.
        names = [name for name in queue.guaranteed if name in demand and name not in judged]
        if (
            queue.parent is None
            or queue.properties.preemption_policy == "fence"
            or any(queue.staying(name) + demand[name] > queue.guaranteed[name] for name in names)
            or any(
                queue.used.get(name, 0) + demand[name] > most
                for name, most in queue.max.items()
                if name in demand
            )
        ):
            break
        if names and not judged:
            claim.reason = f"queue {queue.path} is reclaiming its guaranteed resources"
        judged.update(names)
        priority = priority_outside(queue, priority)
        for sibling in queue.parent.children.values() if judged else ():
            if sibling is not queue:
                _reach_into(claim, sibling, priority, ())
    return claim if claim.leaves else None


def _reach_into(claim: Claim, queue: Queue, priority: float, guards: tuple[Queue, ...]) -> None:
    properties = queue.properties
    if queue.staying("pods") <= 0:
        return
    if not properties.priority_fence:
        priority -= properties.priority_offset
    elif properties.priority_offset > priority:
        return
    else:
        priority = math.inf
    if queue.guaranteed:
        if all(
            name in queue.guaranteed and queue.staying(name) <= queue.guaranteed[name]
            for name in claim.demand
        ):
            return
        guards = (*guards, queue)
    for child in queue.children.values():
        _reach_into(claim, child, priority, guards)
    if queue.is_leaf and properties.preemption_policy != "disabled":
        claim.leaves[queue] = priority
        claim.guards[queue] = guards


def room_on_node(ask: Ask, reason: str) -> Claim:
    """The claim of a tenant's DaemonSet. It needs no guarantee of its own, and passes nobody's."""
    leaf, priority = ask.application.queue, ask.priority
    claim = Claim(-math.inf, reason, demand_of([ask]), spares_opted_out=True)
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
    if not properties.priority_preemption or properties.preemption_policy == "disabled":
        return None
    if not _may_preempt(asks):
        return None
    priority = min(ask.priority for ask in asks)
    reason = f"it has a higher priority ({priority}) in queue {leaf.path}"
    return Claim(_due(asks), reason, demand_of(asks), {leaf: priority - 1})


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
        """The pods that hold some of the excess, in the order in which to take them."""
        found = [
            ask
            for ask in _asks_in([self.leaf])
            if _can_be_victim(ask)
            and ask.protected_until <= now
            and any(name in ask.resources for name in self.amounts)
        ]
        return sorted(found, key=_excess_order)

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
            and all(_keeps_guarantee(each, lost) for each in leaf.lineage if queue in each.lineage)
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
