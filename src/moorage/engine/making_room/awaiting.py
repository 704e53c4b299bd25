"""A job whose victims are still leaving waits for them, and evicts no others."""

from moorage.engine.causes import OverQuota
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.placing.assessment import Assessment


class AwaitVictims(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        ledger, job = self._ledger, assessment.job
        nodes = set(assessment.held.values())
        if not nodes or not nodes <= ledger.cluster.table.rows.keys():
            return None
        coming = [task for task in job.awaited or () if task in ledger.departing]
        # Our own have gone, but until other preemptors' have too, both are counted.
        if not coming and isinstance(assessment.cause, OverQuota):
            coming = [task for task in ledger.departing if task.ask and task.ask.charged]
        elif not coming:
            coming = [t for node in sorted(nodes) for t in ledger.on(node) if t in ledger.departing]
        return Room(When.AFTER_EVICTIONS, departing=coming) if coming else None
