"""The rights that queues give to take room: by guarantee, by priority, and for the system."""

import math
from collections.abc import Sequence

from moorage.engine.causes import OverQuota
from moorage.engine.making_room.room import Room
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import ByClaim, ByPriority, ForDaemonSet, Rules
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.tasks import Want
from moorage.objects.kinds import SYSTEM_NAMESPACE
from moorage.queues import QueueTree
from moorage.queues.preemption import room_on_node

_AGAIN_SECONDS = 15.0


class Reclaim(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        want, cause, wake = assessment.want, assessment.cause, assessment.wake
        # Evictions can free a queue's maximum, but never a user's limit or a place in line.
        for_quota = isinstance(cause, OverQuota) and cause.blocked.kind == "queue"
        if isinstance(cause, OverQuota) and (not for_quota or cause.blocked.never):
            return None
        if (tree := self._ledger.tree) is None:
            return None
        with self._holds.trial(assessment.job, want):
            if self._holds.lift_borrowers(want) and (room := self._clearing.without_victims(want)):
                return room
            for rules in self._rights(tree, want, wake):
                self._outbox.preemption_attempts += 1
                if room := self._clearing.plan(want, rules):
                    return room
                if isinstance(rules, ByClaim):
                    protected_until = rules.claim.next_eligible(self._clock.now) or math.inf
                    wake.by(self._clock.distant(protected_until))
        if for_quota and wake.topics:  # the tree wakes it only for freed quota
            wake.by(self._clock.distant(self._clock.now + _AGAIN_SECONDS))
        return None

    def _rights(self, tree: QueueTree, want: Want, wake: Wake) -> Sequence[Rules]:
        now = self._clock.now
        pods = [task.pod for task in want.tasks]
        if any(pod.spec.preemption_policy == "Never" for pod in pods):
            return []
        # Whatever the queues say, a cluster needs its critical pods. Other rights come first.
        critical = all(pod.critical for pod in pods)
        last_resort = [ByPriority(min(pod.priority for pod in pods))] if critical else []
        asks = [task.ask for task in want.cheapest() if task.ask]
        if not asks:
            return last_resort
        if asks[0].pinned and (critical or pods[0].namespace == SYSTEM_NAMESPACE):
            return [ForDaemonSet(asks[0].priority, now), *last_resort]
        if asks[0].pinned:
            wake.topics.add(topics.POD_ARRIVED)
            return [ByClaim(room_on_node(asks[0], ForDaemonSet.reason), now)]
        due = []
        for claim in filter(None, (tree.reclaim(asks), tree.outrank(asks))):
            if claim.due > now:
                wake.by(claim.due)
            else:
                due.append(ByClaim(claim, now))
                wake.topics.add(topics.POD_ARRIVED)  # it may take a queue past its guarantee
        return [*due, *last_resort]
