"""The rights that queues give to take room: by guarantee, by priority, and for the system."""

from dataclasses import replace

from moorage.engine.causes import OverQuota, QuotaReserved
from moorage.engine.making_room.hunt import Hunt
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import ByClaim, Rules, by_priority
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.reservations import Purpose, Reservations
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import priority_of
from moorage.objects.kinds import SYSTEM_NAMESPACE
from moorage.objects.resources import Resources, total_of
from moorage.queues import Claim, QueueTree
from moorage.queues.preemption import room_on_node, system_room_on_node

# Each is planned afresh whenever room comes free, so there are only a few.
_MAX_ANNOUNCED = 8


class Reclaim(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        cause, wake, tree = assessment.cause, assessment.wake, self._ledger.tree
        # Evictions can free a queue's maximum, but never a user's limit or a place in line.
        if isinstance(cause, OverQuota) and (cause.blocked.kind != "queue" or cause.blocked.never):
            return None
        if tree is None or assessment.never_preempts or isinstance(cause, QuotaReserved):
            return None
        announced = None
        for rules in self.rights(tree, assessment, wake):
            if rules.claim and rules.claim.due > self._clock.now:
                wake.by(rules.claim.due)
                announced = announced or self._announce(assessment, rules)
                continue
            self._outbox.preemption_attempts += 1
            if (room := self._look(assessment, self.hunt(assessment, rules))) is None:
                continue
            if room.victims or not _would_borrow(tree, assessment):
                return room
            # Nobody passes a hold, so it must not get one on room that others have paid for.
            wake.topics.add(topics.POD_LEFT)
            break
        return announced

    def to_come(self, assessment: Assessment, wake: Wake) -> Resources:
        """Its own later pods, and those of started gangs in its leaf, use the guarantee too."""
        job, lead = assessment.job, assessment.want.tasks[0]
        leaf, own = lead.ask and lead.ask.application.queue, job.to_come
        totals = (
            each for each in self._reservations.by_job.values() if each.purpose is Purpose.TOTAL
        )
        started = [e for e in totals if e.job not in (job, lead.gang) and e.standing.leaf is leaf]
        if not started:
            return own
        wake.topics |= {(Reservations, each.job) for each in started}
        needed = {*own, *(name for task in assessment.want.tasks for name in task.pod.requests)}
        others = total_of(each.demand for each in started)
        return total_of([own, {name: n for name, n in others.items() if name in needed}])

    def rights(self, tree: QueueTree, assessment: Assessment, wake: Wake) -> list[Rules]:
        want = assessment.want
        pods = [task.pod for task in want.tasks]
        # Whatever the queues say, a cluster needs its critical pods. Other rights come first.
        critical = all(pod.critical for pod in pods)
        last_resort = [by_priority(priority_of(want.tasks))] if critical else []
        asks = [task.ask for task in want.cheapest() if task.ask]
        claims: list[Claim | None] = []
        if asks and asks[0].pinned:
            system = critical or pods[0].namespace == SYSTEM_NAMESPACE
            claims = [(system_room_on_node if system else room_on_node)(asks[0])]
        elif asks:
            claims = [tree.reclaim(asks, self.to_come(assessment, wake)), tree.outrank(asks)]
        for claim in filter(None, claims):
            if claim.promised or asks[0].pinned:
                wake.topics.add(topics.QUEUES)
            if claim.widens is not None:
                wake.when(*claim.widens)
        return [*(ByClaim(claim) for claim in claims if claim and claim.leaves), *last_resort]

    def _look(self, assessment: Assessment, hunt: Hunt) -> Room | None:
        room, rules = self._search(assessment, hunt), hunt.rules
        if room is None and isinstance(rules, ByClaim):
            guards = (queue for own in rules.claim.guards.values() for queue in own)
            for queue in dict.fromkeys(guards) if hunt.possible else rules.shielding:
                assessment.wake.when(queue, rules.claim.borrows_more(queue, hunt.lacking))
        return room

    def _announce(self, assessment: Assessment, rules: Rules) -> Room | None:
        """Until its delay is up, keep borrowers out of the room that the job is going to take."""
        job, want = assessment.job, assessment.want
        others = (each for each in self._reservations.by_job.values() if each.job is not job)
        if sum(each.purpose is Purpose.RECLAIM for each in others) >= _MAX_ANNOUNCED:
            return None
        who = Standing.of(job, want)
        with self._reservations.planning(who):
            room = self._look(assessment, hunt := self.hunt(assessment, rules, stacked=True))
        if room is None:
            return None
        assert rules.claim and assessment.arranger
        reservation = room.reserved(Purpose.RECLAIM, who, hunt.short)
        reservation.until = rules.claim.due
        assessment.wake.lacks += assessment.arranger.demand.any_slot()
        return replace(room, when=When.LATER, reservations=[reservation])


def _would_borrow(tree: QueueTree, assessment: Assessment) -> bool:
    who = Standing.of(assessment.job, assessment.want)
    entitled = who.guarantor or who.exempt or assessment.want.tasks[0].pod.critical
    return not entitled and any(queue.guaranteed for queue in tree.queues.values())
