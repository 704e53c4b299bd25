"""Reservation: keeping nodes for a job as they empty, so that smaller pods cannot starve it."""

import math

from moorage.engine.causes import NoRoom
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import ByWaiting
from moorage.engine.placing.assessment import Assessment
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.tasks import Gang, Task

# A gang that is younger holds no nodes idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
# A long backlog of large pods must not hold the whole cluster idle, nor fix the queues' order.
_NODES_PER_LONE_HOLD = 10
_NODE_CHANGES = frozenset((topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"))
_AS_IT_IS = Room(When.AFTER_ENDS)


class Reserve(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        job, cause, diagnosis = assessment.job, assessment.cause, assessment.diagnosis
        if not isinstance(cause, NoRoom) or diagnosis is None:
            return None
        if isinstance(job, Gang):
            return self._for_gang(job, cause.fitting, assessment.wake)
        assert isinstance(job, Task)
        self._ledger.set_hopeless([job], not diagnosis.evictable().any())
        return self._for_pod(job, diagnosis, assessment.wake)

    def _for_gang(self, gang: Gang, fitting: int, wake: Wake) -> Room | None:
        ledger, want = self._ledger, gang.want
        due = min(task.pod.created or task.seen_at for task in want.tasks) + RESERVE_AFTER_SECONDS
        wake.topics |= _NODE_CHANGES
        reserved = [task for task in want.tasks if task.hold and task.hold.reservation]
        sound = len(reserved) == want.count and gang.reserved_at == ledger.node_version
        left = len(gang.awaited or ()) if sound else 0
        # Moving a reservation throws away the wait so far, so it moves only for a shorter one.
        more_room, gang.fitting = fitting > gang.fitting, fitting
        if left and not more_room:
            return _AS_IT_IS
        with self._holds.trial(gang, want):
            room = self._clearing.plan(want, ByWaiting(ledger.now))
        if left and (room is None or len(room.victims + room.departing) >= left):
            return _AS_IT_IS
        ledger.set_hopeless(want.tasks, room is None)
        if room is not None and due > ledger.now:
            wake.by(due)
            return None
        gang.reserved_at = ledger.node_version if room else gang.reserved_at
        return room

    def _for_pod(self, task: Task, diagnosis: Diagnosis, wake: Wake) -> Room | None:
        """Under queues, for a pod so large that no one pod's end makes room for it."""
        ledger = self._ledger
        due = self._clock.distant(task.seen_at + RESERVE_AFTER_SECONDS)
        if ledger.tree is None or task.gang or due == math.inf:
            return None
        if task.hold and task.hold.reservation and task.awaited:
            row = ledger.cluster.table.rows.get(task.hold.placed.node)
            if row is not None and diagnosis.evictable()[row]:
                wake.topics |= _NODE_CHANGES
                return _AS_IT_IS
        if ByWaiting in diagnosis.futile or not diagnosis.evictable().any():
            return None
        room = None
        with self._holds.trial(task, task.want):
            held = sum(hold.reservation and not other.gang for other, hold in self._holds.all())
            if held * _NODES_PER_LONE_HOLD < diagnosis.node_count:
                room = self._clearing.plan(task.want, ByWaiting(ledger.now))
        if room is None or len(room.victims + room.departing) < 2:
            diagnosis.futile[ByWaiting] = None
            return None
        if due > ledger.now:
            wake.by(due)
            return None
        wake.topics |= _NODE_CHANGES
        return room
