"""Backfill: a pod may use reserved room if it is sure to be gone before that room is needed."""

from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims import facts
from moorage.engine.placing.assessment import Assessment


class Backfill(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        task = assessment.stuck
        if task is None or task.gang or task.hold or task.pod.spec.active_deadline_seconds is None:
            return None
        with self._ledger.undo.trial():
            if not self._holds.lift_reservations(after=facts.ends(task, self._clock.now)):
                return None
            if (row := self._arranger.pipeline(task).choose(task.pod)) is None:
                return None
            self._arranger.put(task, row)
            assert task.placed is not None
            return Room(When.NOW, {task: task.placed})
