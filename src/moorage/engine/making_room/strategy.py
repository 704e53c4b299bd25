"""What a way of making room has to provide."""

from abc import ABC, abstractmethod

from moorage.engine.making_room.clearing import Clearing
from moorage.engine.making_room.room import Room
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state.shared import SharedState


class Strategy(ABC):
    def __init__(self, state: SharedState, arranger: Arranger, clearing: Clearing) -> None:
        self._clock, self._ledger, self._holds, self._backlog, self._outbox = state
        self._arranger = arranger
        self._clearing = clearing

    @abstractmethod
    def find(self, assessment: Assessment) -> Room | None:
        """Look for room for a job that cannot start, without placing or evicting anyone.

        If there is none, add to `assessment.wake` whatever could change that.
        """
