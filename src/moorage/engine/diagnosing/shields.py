"""Why a job cannot have its room by evicting.

Ever more pods are counted as gone: those that it may evict, then those that one rule after another
protects. The first rule without which it would have slots enough is the one in its way.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.engine import details
from moorage.engine.details import Shield
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.victims.rules import ByClaim, Rules, by_priority
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import running as pods
from moorage.engine.state.backlog import Wake
from moorage.engine.state.running import Reach
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Task, priority_of
from moorage.jobs.terms import HIGHEST_PRIORITY
from moorage.objects.resources import Resources, total_of
from moorage.queues import Claim, Queue
from moorage.queues.accounts import demand_of

_Stage = tuple[Mask, Shield]


class Shields(EnginePart):
    """For one job that has no room, in the present state."""

    def __init__(self, state: SharedState, reclaim: Reclaim, assessment: Assessment) -> None:
        super().__init__(state)
        assert assessment.arranger is not None
        self._reclaim, self._assessment = reclaim, assessment
        self._want, self._demand = assessment.want, assessment.arranger.demand
        self._asks = [task.ask for task in self._want.cheapest() if task.ask]

    @cached_property
    def rights(self) -> list[Rules]:
        """By which it may evict, now or after its delay."""
        assessment, tree = self._assessment, self._ledger.tree
        if assessment.never_preempts:
            return []
        if tree is not None:
            return self._reclaim.rights(tree, assessment, Wake())
        return [] if assessment.below is None else [by_priority(assessment.below)]

    def main(self) -> Shield:
        stuck = self._running.in_state(pods.STUCK)
        if stuck.any() and self.would_do(stuck) and not self.would_do(stuck & False):
            return details.StuckPods()
        ledger, below = self._ledger, self._assessment.below
        if ledger.tree is None and below is not None and below <= ledger.lowest_priority:
            return self._last_word  # as on most clusters, where nobody has a priority
        for gone, shield in self._stages():
            if self.would_do(gone):
                return self._dated(gone) if isinstance(shield, details.MinRunTime) else shield
        return self._last_word

    def of(self, task: Task) -> Shield | None:
        """What protects one pod. None if it could be evicted, were that enough."""
        running, index = self._running, self._running.index[task]
        if running.numbers[pods.STATE, index] == pods.STUCK:
            return details.StuckPods()
        shield = next((each for gone, each in self._all_stages if gone[index]), self._last_word)
        if isinstance(shield, details.MinRunTime):
            return details.MinRunTime(self._protected_until[index])
        if isinstance(shield, details.Guaranteed) and self._borrows(task):
            return None
        return None if isinstance(shield, details.NoVictimsWillDo) else shield

    def would_do(self, gone: Mask) -> bool:
        """Whether there would be slots enough without these pods. Reservations do not count."""
        running, demand = self._running, self._demand
        freed = running.usage(demand.names, gone | running.in_state(pods.DEPARTING))
        return bool(demand.hosts(self._want, self._free + freed).any())

    @cached_property
    def _free(self) -> Floats:
        return self._demand.free()

    @cached_property
    def _all_stages(self) -> list[_Stage]:
        return list(self._stages())

    def _stages(self) -> Iterator[_Stage]:
        running, now = self._running, self._clock.now
        for rules in self.rights:
            hunt, claim = self._reclaim.hunt(self._assessment, rules), rules.claim
            if claim is not None and claim.due > now:
                yield hunt.eligible, details.Delayed(self._asks[0].preemption_delay)
            elif claim is not None and any(claim.guards.values()) and self._demand.plain:
                yield hunt.eligible, details.Guaranteed()
            else:
                yield hunt.eligible, details.NoVictimsWillDo()
            if claim is not None and (running.facts[pods.PROTECTED] > now).any():
                yield self._within(hunt.reach), details.MinRunTime(now)
        if (claim := self._claim) is not None and claim.leaves:
            yield self._of_leaves(claim.leaves), details.Guaranteed()
            reached = self._of_leaves(dict.fromkeys(claim.leaves, np.inf))
            yield from self._by_rank(reached)
            own = running.under(self._leaf) & running.in_state(pods.STAYING)
            yield reached | own, details.OwnQueue(self._leaf.path)
        elif self._ledger.tree is None and self.rights:
            yield from self._by_rank(running.in_state(pods.STAYING))

    def _by_rank(self, reached: Mask) -> Iterator[_Stage]:
        """A pod that is marked as not preemptible counts as having a priority of its own."""
        marked = self._running.facts[pods.PRIORITY] == HIGHEST_PRIORITY + 1
        yield reached & ~marked, details.Outranked(priority_of(self._want.tasks))
        if marked.any():
            yield reached, details.Marked()

    @cached_property
    def _last_word(self) -> Shield:
        """What keeps it from the pods that no right of its own reaches."""
        assessment, tree = self._assessment, self._ledger.tree
        if assessment.never_preempts:
            return details.MayNotPreempt()
        if tree is None or not self._asks:
            outranked = details.Outranked(priority_of(self._want.tasks))
            return outranked if self.rights else details.PreemptionOff()
        if not tree.config.partition.preemption:
            return details.PreemptionOff()
        if self._asks[0].admitted:
            return details.AdmittedElsewhere()
        claim, demand = self._claim, total_of([demand_of(self._asks), self._to_come])
        if claim is not None and claim.widens is not None:
            queue = claim.widens[0]
            for name, most in queue.guaranteed.items():
                if name in demand and queue.staying(name) + demand[name] > most:
                    return details.BeyondGuarantee(queue.path, name, demand[name], most)
        lineage = self._leaf.lineage
        if not (self._asks[0].pinned or any(demand.keys() & q.guaranteed.keys() for q in lineage)):
            return details.NoGuarantee(self._leaf.path)
        fence = next((q for q in lineage[:-1] if q.properties.preemption_policy == "fence"), None)
        return details.Fenced(fence.path) if fence else details.OutOfReach()

    @property
    def _leaf(self) -> Queue:
        return self._asks[0].application.queue

    @cached_property
    def _claim(self) -> Claim | None:
        """On other queues' pods."""
        if self._asks and self._asks[0].pinned:
            return next((each.claim for each in self.rights if isinstance(each, ByClaim)), None)
        tree = self._ledger.tree
        return tree.reclaim(self._asks, self._to_come) if tree and self._asks else None

    @cached_property
    def _to_come(self) -> Resources:
        return self._reclaim.to_come(self._assessment, Wake())

    def _borrows(self, task: Task) -> bool:
        guards = (
            self._claim.guards.get(task.ask.application.queue) if self._claim and task.ask else ()
        )
        return all(
            any(queue.staying(name) > most for name, most in queue.guaranteed.items())
            for queue in guards or ()
        )

    def _of_leaves(self, highest: dict[Queue, float]) -> Mask:
        by_leaf = {(leaf, has): most for leaf, most in highest.items() for has in (False, True)}
        return self._within(Reach(by_leaf=by_leaf))

    def _within(self, reach: Reach) -> Mask:
        """Whatever their minimum run times."""
        running = self._running
        found = running.facts[pods.PRIORITY] <= running.ceilings(reach)[running.numbers[pods.LEAF]]
        return np.asarray(found & running.in_state(pods.STAYING))

    @cached_property
    def _protected_until(self) -> Floats:
        """A rigid gang is safe for as long as any member is."""
        running = self._running
        staying, units = running.in_state(pods.STAYING), running.numbers[pods.UNIT]
        by_unit = np.full(len(units), self._clock.now)
        np.maximum.at(by_unit, units[staying], running.facts[pods.PROTECTED, staying])
        return np.asarray(by_unit[units])

    def _dated(self, gone: Mask) -> Shield:
        """With the first time at which enough of these pods may go."""
        until = self._protected_until
        times = np.unique(until[gone]).tolist()
        first = bisect_left(times, True, key=lambda time: self.would_do(gone & (until <= time)))
        if not times[first:] or times[first] <= self._clock.now:  # something else protects them
            return details.NoVictimsWillDo()
        return details.MinRunTime(times[first])
