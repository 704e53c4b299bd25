"""Moving a few interruptible pods, where there is room enough but it lies in pieces."""

from moorage.engine.causes import NoRoom
from moorage.engine.making_room.homes import MOVE_SECONDS, Homes
from moorage.engine.making_room.room import Room
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.choosing import SMALL
from moorage.engine.making_room.victims.rules import Moving
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.reservations import Reservations
from moorage.engine.state.shared import SharedState
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.resources import total_of

MAX_MOVES = 8
"""For one job, and in the whole cluster within `MOVE_SECONDS`."""
_MAX_TRIES = 8


class Move(Strategy):
    def __init__(self, state: SharedState, placer: Placer, assessor: Assessor) -> None:
        super().__init__(state, placer, assessor)
        self._homes = Homes(state, placer)

    def find(self, assessment: Assessment) -> Room | None:
        wake = assessment.wake
        if not isinstance(assessment.cause, NoRoom) or assessment.never_preempts:
            return None
        if not self._ledger.any_interruptible:
            wake.when(topics.NEW_KIND_OF_VICTIM, lambda: self._ledger.any_interruptible)
            return None
        return self.plan(assessment, Moving(), paced=True)

    def _too_soon(self, moves: int, wake: Wake) -> bool:
        recent = [t for t in self._reservations.moves if t + MOVE_SECONDS > self._clock.now]
        if (over := len(recent) + moves - MAX_MOVES) > 0:
            wake.by(recent[over - 1] + MOVE_SECONDS)
        return over > 0

    def plan(self, assessment: Assessment, rules: Moving, paced: bool = False) -> Room | None:
        """With a reservation for each pod that moves, on the node that it is to go to."""
        wake, ledger = assessment.wake, self._ledger
        needs = total_of(task.pod.requests for task in assessment.want.cheapest())
        needs |= self._assessor.needed_in_sum(assessment.job, assessment.want)

        def enough() -> bool:  # moving frees nothing in sum
            return all(amount <= ledger.free_in_sum(name) for name, amount in needs.items())

        if not enough():
            for topic in (topics.POD_LEFT, topics.NODE_ADDED, "allocatable"):
                wake.when(topic, enough)
            return None
        hunt = self.hunt(assessment, rules)
        # On a small cluster a first search is cheap, and may find pods that can swap places.
        sift = len(ledger.cluster.table.names) > SMALL
        sifted, tries = False, _MAX_TRIES
        while hunt.possible and tries:
            wake.topics.add(PodDisruptionBudget)
            if (fewest := hunt.fewest(MAX_MOVES)) > MAX_MOVES:
                break
            if paced and self._too_soon(int(fewest), wake):
                return None
            if sift and not sifted:
                sifted, stranded = True, list(self._homes.homeless(hunt))
            else:
                room = self._search(assessment, hunt)
                if room is None or not room.victims:
                    self._await_claims(wake)
                    return None
                if len(room.victims) > MAX_MOVES:
                    break
                if (first := self._homes.rehouse(room)) is None:
                    return None if paced and self._too_soon(len(room.victims), wake) else room
                stranded, sift, tries = (
                    [first, *self._homes.filtered_out(hunt, first)],
                    True,
                    tries - 1,
                )
                if tries < _MAX_TRIES // 2:  # they may all be after the same few places
                    stranded += self._homes.like(first, hunt, room)
            rules.stranded += stranded
            hunt = self.hunt(assessment, rules) if stranded else hunt
        if hunt.possible:
            wake.topics |= {topics.POD_LEFT, topics.NODE_ADDED}
        else:
            hunt.waits(wake, assessment.diagnosis)
        if hunt.possible or rules.stranded:
            self._await_claims(wake)
        return None

    def _await_claims(self, wake: Wake) -> None:
        claiming = (each for each in self._reservations.respected if each.claims)
        wake.topics |= {(Reservations, each.job) for each in claiming}
