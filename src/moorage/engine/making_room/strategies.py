"""Tries the ways of making room in order, and acts on the first that works.

To add a way, write a `Strategy` and put it in `STRATEGIES`.
"""

from moorage.engine.binding.attempts import Attempts
from moorage.engine.making_room.awaiting import AwaitVictims
from moorage.engine.making_room.backfill import Backfill
from moorage.engine.making_room.clearing import Clearing
from moorage.engine.making_room.preempt import PreemptByPriority
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.reserve import Reserve
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims import facts
from moorage.engine.placing.arranging import Arranger
from moorage.engine.state.shared import SharedState
from moorage.engine.state.tasks import HoldKind, Job

STRATEGIES: tuple[type[Strategy], ...] = (
    Backfill,
    AwaitVictims,
    PreemptByPriority,
    Reclaim,
    Reserve,
)


class MakingRoom:
    """Strategies only look. This is the one place that evicts and holds."""

    def __init__(self, state: SharedState, arranger: Arranger, attempts: Attempts) -> None:
        self._clock, self._ledger, self._holds, self._backlog, self._outbox = state
        self._attempts = attempts
        self.clearing = Clearing(state.ledger, arranger)
        self.strategies = [strategy(state, arranger, self.clearing) for strategy in STRATEGIES]

    def take(self, job: Job, room: Room) -> None:
        """Place the job's pods, or else keep the room for them and evict who must go."""
        ledger = self._ledger
        if room.when is When.NOW:
            for task, placed in room.places.items():
                ledger.place(task, placed.node, placed.pod)
            return
        if room.places:
            self._holds.drop(job)
        if room.when is When.AFTER_EVICTIONS:
            self._evict(room)
            leaving = (task for task in room.victims + room.departing if task in ledger.departing)
            ledger.set_awaited(job, leaving)
        elif room.places:
            ends = [facts.ends(task, ledger.now) for task in room.victims]
            until = max((end for end in ends if end < facts.NEVER), default=0.0)
            for task, placed in room.places.items():
                self._holds.keep(task, HoldKind.RESERVATION, placed, until)
            ledger.set_awaited(job, room.victims + room.departing)

    def enforce_maximums(self) -> None:
        """Evict from the queues that have been over a lowered maximum for too long."""
        if (tree := self._ledger.tree) is None:
            return
        for excess in tree.quota_preemptions(self._clock.now, self._clock.distant):
            for victims in self.clearing.over_maximum(excess):
                for victim in victims:
                    self.clearing.budgets.spend(victim.pod)
                    self._attempts.evict(victim, excess.reason)

    def _evict(self, room: Room) -> None:
        by_node = {placed.node: task for task, placed in room.places.items()}
        for victim in room.victims:
            if victim.placed is not None and room.rules is not None:
                self.clearing.budgets.spend(victim.pod)
                preemptor = by_node.get(victim.placed.node) or next(iter(room.places))
                self._attempts.evict(victim, room.rules.reason, preemptor)
        kind = HoldKind.NOMINATION if self._ledger.tree is None else HoldKind.RECLAIM
        for task, placed in room.places.items():
            self._holds.keep(task, kind, placed)
