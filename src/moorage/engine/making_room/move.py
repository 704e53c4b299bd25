"""Moving a few interruptible pods, where there is room enough but it lies in pieces."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from moorage.cluster.columns import Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.causes import NoRoom
from moorage.engine.making_room.hunt import Hunt
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.choosing import SMALL
from moorage.engine.making_room.victims.rules import Moving
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.lacks import less_claims, slots_in
from moorage.engine.state.reservations import Purpose, Reservations
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import Task
from moorage.jobs.wants import Wanted
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.resources import total_of
from moorage.objects.size import accelerators
from moorage.queues.accounts import find_blocked

MAX_MOVES = 8
"""For one job, and in the whole cluster at any one time."""
MOVE_SECONDS = 60.0
"""How long a move counts against that, and its place is kept after the pod's grace period."""
_MAX_TRIES = 8


class Move(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        wake, now = assessment.wake, self._clock.now
        if not isinstance(assessment.cause, NoRoom) or assessment.never_preempts:
            return None
        if not self._ledger.any_interruptible:
            wake.when(topics.NEW_KIND_OF_VICTIM, lambda: self._ledger.any_interruptible)
            return None
        if (room := self.plan(assessment, Moving())) is None:
            return None
        recent = [time for time in self._reservations.moves if time + MOVE_SECONDS > now]
        if (over := len(recent) + len(room.victims) - MAX_MOVES) > 0:
            wake.by(recent[over - 1] + MOVE_SECONDS)
            return None
        return room

    def plan(self, assessment: Assessment, rules: Moving) -> Room | None:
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
        if hunt.possible and len(ledger.cluster.table.names) > SMALL:
            rules.stranded += self._homeless(hunt)
        for _ in range(_MAX_TRIES):
            hunt = self.hunt(assessment, rules) if rules.stranded else hunt
            room = self._search(assessment, hunt)
            wake.topics |= {PodDisruptionBudget} if hunt.possible else set()
            if rules.stranded:
                claiming = (each for each in self._reservations.respected if each.claims)
                wake.topics |= {(Reservations, each.job) for each in claiming}
            if room is None or not room.victims:
                return None
            if len(room.victims) > MAX_MOVES:
                break
            if (stranded := self._rehouse(room)) is None:
                return room
            rules.stranded += [stranded] if rules.stranded else [stranded, *self._homeless(hunt)]
        wake.topics |= {topics.POD_LEFT, topics.NODE_ADDED}
        return None

    def _homeless(self, hunt: Hunt) -> Iterator[Task]:
        """Those for which no other node has room. Finding that out would take a search for each."""
        running, cluster = self._running, self._ledger.cluster
        free = np.array([Nodes(cluster).free(name) for name in running.resources], float)
        free = less_claims(free, self._reservations.claimed(running.resources))
        chosen = np.flatnonzero(hunt.eligible)
        requests = running.requests(running.resources, chosen)
        sizes, numbers = np.unique(requests.T, axis=0, return_inverse=True)
        roomy = [np.flatnonzero(slots_in(free, size)) for size in sizes]
        for index, number in zip(chosen.tolist(), numbers.ravel().tolist(), strict=True):
            task, rows = running.tasks[index], roomy[number]
            rows = rows[rows != running.rows[index]]
            if not (len(rows) and _is_ours_to_place(task) and self._would_take(task)[rows].any()):
                yield task

    def _would_take(self, task: Task) -> Mask:
        """The nodes that would take its replacement if they were empty."""
        again = _replacement(task)
        pipeline = self._placer.pipeline(again)
        return pipeline.static_nodes(again.pod, pipeline.outline(again.pod)[0])

    def _rehouse(self, room: Room) -> Task | None:
        """Find each victim a node, or else give the first that has none."""
        ledger, placer, reservations = self._ledger, self._placer, []
        with ledger.undo.trial():
            for task in room.victims + room.departing:
                ledger.take_out(task)
            for task, place in room.places.items():
                ledger.place(task, place.node, place.pod)
                ledger.charge(task)
            for victim in sorted(room.victims, key=lambda task: -accelerators(task.pod.requests)):
                if victim.ask is not None and find_blocked([victim.ask]):
                    return victim  # its queue would not admit the pod that replaces it
                ledger.charge(victim)
                again = _replacement(victim)
                again.ask = victim.ask  # its replacement has quota for the same flavours
                ledger.choose(again, victim.ask.flavors if victim.ask else ())
                if not _is_ours_to_place(again) or (row := placer.find(again, snug=True)) is None:
                    return victim
                placer.put(again, row)
                assert again.placed is not None
                # It is not waiting, so has no turn that a reload could put out of date.
                who = Standing.of(victim, Wanted((victim,)))._replace(turn=())
                kept = Room(When.LATER, {victim: again.placed}).reserved(Purpose.MOVE, who, ())
                gone = ledger.now + victim.pod.spec.termination_grace_period_seconds
                kept.expires = self._clock.distant(gone + MOVE_SECONDS)
                reservations.append(kept)
        room.reservations = reservations
        return None


def _replacement(task: Task) -> Task:
    return Task(replace(task.pod, spec=replace(task.pod.spec, node_name="")), task.profile, 0.0)


def _is_ours_to_place(task: Task) -> bool:
    """Another scheduler, or an extender, might refuse the node that we have in mind."""
    extenders = task.profile and task.profile.extenders
    return task.profile is not None and not (extenders and extenders.having(task.pod, "filter"))
