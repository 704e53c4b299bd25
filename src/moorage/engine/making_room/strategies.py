"""Tries the ways of making room in order, and acts on the first that works.

To add a way, write a `Strategy` and put it in `STRATEGIES`.
"""

from dataclasses import replace
from itertools import product
from typing import TypeVar

from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import OverQuota
from moorage.engine.making_room.awaiting import AwaitVictims
from moorage.engine.making_room.excess import over_maximum
from moorage.engine.making_room.move import Move
from moorage.engine.making_room.preempt import PreemptByPriority
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.reserving.nodes import ReserveNodes, TakeBack
from moorage.engine.making_room.reserving.quota import ReserveQuota
from moorage.engine.making_room.reserving.total import ReserveTotal
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import Order
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, HoldKind, Job

STRATEGIES: tuple[type[Strategy], ...] = (
    AwaitVictims,
    TakeBack,
    Move,
    PreemptByPriority,
    Reclaim,
    ReserveNodes,
    ReserveTotal,
    ReserveQuota,
)
S = TypeVar("S", bound=Strategy)


def _room_could_help(assessment: Assessment) -> bool:
    cause = assessment.cause
    return bool(
        not isinstance(cause, OverQuota) or assessment.held or cause.blocked.frees_by_itself
    )


class MakingRoom(EnginePart):
    """Strategies only look. This is the one place that evicts, holds and reserves."""

    def __init__(
        self, state: SharedState, placer: Placer, assessor: Assessor, attempts: Attempts
    ) -> None:
        super().__init__(state)
        self._attempts = attempts
        self._assessor = assessor
        self._strategies = [strategy(state, placer, assessor) for strategy in STRATEGIES]

    def strategy(self, kind: type[S]) -> S:
        return next(each for each in self._strategies if isinstance(each, kind))

    def find(self, assessment: Assessment) -> Room | None:
        """Each way is tried for all of the job's flavours before the next way is for any."""
        if not (each_flavor := list(filter(_room_could_help, assessment.each_flavor))):
            return None
        self._running.refresh()
        room, take = None, self._assessor.flavors.take
        with self._holds.trial(assessment.want.tasks):
            for strategy, tried in product(self._strategies, each_flavor):
                take(tried.billing)
                if room := self._in_time(strategy, tried):
                    break
        if room is not None:
            take(tried.billing)
        assessment.hopeless = all(each.hopeless for each in each_flavor)
        assessment.line = next((each.line for each in each_flavor if each.line), None)
        return room

    def _in_time(self, strategy: Strategy, assessment: Assessment) -> Room | None:
        """Its room, on nodes that no window will have closed by the time that the victims go."""
        windows, wake = self._state.windows, assessment.wake
        if not windows.by_node:
            return strategy.find(assessment)
        with self._ledger.undo.trial():
            room, searched = strategy.find(assessment), -1.0
        while room is not None and room.when is When.AFTER_EVICTIONS:
            delay = max(map(self._ledger.time_to_leave, room.victims + room.departing), default=0)
            places = [(place.node, task.pod) for task, place in room.places.items()]
            moved = ((each.held, each.job.pending[0].pod) for each in room.reservations)
            places += [(node, pod) for nodes, pod in moved for node in nodes]
            with windows.after_evictions(delay):
                if all(windows.is_open(*place) for place in places):
                    break
                if delay <= searched:
                    return None
                # What this search finds lacking holds only for this delay.
                lacks, seen = list(wake.lacks), assessment.diagnosis
                assessment.diagnosis = seen and replace(seen, futile={})
                with self._ledger.undo.trial():
                    room, searched = strategy.find(assessment), delay
                wake.lacks, assessment.diagnosis = lacks, seen
            wake.topics |= {topics.POD_LEFT, topics.NODE_ADDED}
        return room

    def take(self, job: Job, room: Room) -> None:
        """Keep the room for the job's pods, and evict who must go."""
        ledger = self._ledger
        if room.places or room.reservations:
            self._holds.drop(job)
        if room.when is When.AFTER_EVICTIONS:
            self._evict_for(job, room)
            leaving = (task for task in room.victims + room.departing if task in ledger.departing)
            ledger.set_awaited(job, leaving)
        elif room.reservations:
            ledger.set_awaited(job, room.victims + room.departing)
        for reservation in room.reservations:
            self._reservations.keep(reservation)
        for reservation in room.ousted:
            self.give_up(reservation.job)
            self._backlog.activate(reservation.job)

    def give_up(self, job: Job) -> None:
        self._holds.drop(job)
        self._reservations.drop(job)

    def enforce_maximums(self) -> None:
        """Evict from the queues that have been over a lowered maximum for too long."""
        if (tree := self._ledger.tree) is None:
            return
        for excess in tree.quota_preemptions(self._clock.now, self._clock.distant):
            self._running.refresh()
            for victims in over_maximum(self._ledger, self._running, excess):
                self._attempts.evict(victims, excess.reason)

    def clear_windows(self) -> None:
        """Evict the guests of the nodes whose windows have begun, and what cannot do without."""
        windows = self._state.windows
        victims = dict.fromkeys(task for node in windows.begun for task in windows.guests_on(node))
        windows.begun = {}
        for gang in dict.fromkeys(task.gang for task in victims if task.gang):
            rest = [task for task in gang.members if task.live and task not in victims]
            victims |= dict.fromkeys(gang.stranded(rest))
        why = "a window has begun, and its job is interruptible or past its queue's time limit"
        self._attempts.evict(list(victims), why)

    def _evict_for(self, job: Job, room: Room) -> None:
        if not room.places:
            return
        self._reservations.drop(job)
        if room.rules is not None:
            self._attempts.evict(room.victims, room.rules.reason, room.places)
        # A moved pod may have the higher priority, and its replacement must not take the room back.
        moving = room.rules is not None and room.rules.order is Order.FEWEST
        kind = HoldKind.RECLAIM if moving or self._ledger.tree else HoldKind.NOMINATION
        for task, placed in room.places.items():
            self._holds.keep(task, kind, placed)
        if isinstance(job, Gang):
            self._reservations.keep_total(job, list(room.places), self._clock.now)
