"""Keeping nodes and quota for a job as they come free, so that smaller ones cannot starve it.

Only the first few jobs in turn get a reservation, or a long backlog would hold all idle room. The
others stand in a line, and are called when a place is free.
"""

import math
from collections.abc import Hashable
from functools import partial

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.causes import NoRoom, OverQuota
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import Outlasting, TakingBack
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.reservations import (
    NODES,
    Purpose,
    Reservation,
    Reservations,
    Standing,
    displaces,
)
from moorage.engine.state.running import ENDS, Reach
from moorage.engine.state.tasks import NEVER, Gang, Job, Task
from moorage.queues import Blocked

# A job that is younger holds no nodes idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
PLACES = 4
SHARE = 0.2
"""Of the nodes, for all reservations together, unless there is only one."""
_NODE_CHANGES = frozenset((topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"))
_AS_IT_IS = Room(When.LATER)


class TakeBack(Strategy):
    """Interruptible pods may run in reserved room, and go when only they are left in the way."""

    def find(self, assessment: Assessment) -> Room | None:
        own = self._reservations.by_job.get(assessment.job)
        if own is None or not (guests := [task for task in own.guests if task.live]):
            return None
        return self._search(assessment, self.hunt(assessment, TakingBack(guests)))


class Reserve(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        job, cause = assessment.job, assessment.cause
        own = self._reservations.by_job.get(job)
        own = own if own and own.purpose in (Purpose.WAITING, Purpose.QUOTA) else None
        if isinstance(cause, NoRoom):
            sound = own and job.awaited and own.node_version == self._ledger.node_version
            return (
                self._improved(assessment, own) if own and sound else self._nodes(assessment, own)
            )
        if isinstance(cause, OverQuota) and not cause.blocked.frees_by_itself:
            return None
        if own is None and isinstance(cause, OverQuota) and isinstance(job, Gang):
            return self._quota(assessment, cause.blocked)
        return _AS_IT_IS if own else None

    def _nodes(self, assessment: Assessment, own: Reservation | None) -> Room | None:
        if not self._could_use_nodes(assessment, own) or self._is_too_young(assessment):
            return None
        who = Standing.of(assessment.job, assessment.want)
        kept = _AS_IT_IS if own and own.purpose is Purpose.QUOTA else None
        rivals = self._rivals(who, NODES, PLACES)
        room = None if rivals is None else self._plan(assessment, who)
        if rivals is not None and room is None:
            self._without_a_plan(assessment, bool(rivals))
            return None if assessment.hopeless else kept
        if rivals is None or room is None or self._is_too_much(room.reservations[0], rivals):
            assessment.line = NODES
            return kept
        room.ousted = rivals[PLACES - 1 :]
        self._watch(assessment, room.reservations[0])
        return room

    def _improved(self, assessment: Assessment, own: Reservation) -> Room:
        """Moving a reservation throws away the wait so far, so it moves only for a shorter one."""
        job, arranger, room = assessment.job, assessment.arranger, None
        kinds, elsewhere = (
            arranger.demand.kinds if arranger else [],
            self._elsewhere(assessment, own),
        )
        if arranger and any(kind.slots(arranger.free())[elsewhere].any() for kind in kinds):
            room = self._plan(assessment, Standing.of(job, assessment.want))
        if room is not None:
            sure = all(task.lasts < math.inf for task in room.victims)
            sooner = sure and room.reservations[0].until < own.until
            if not sooner and len(room.victims + room.departing) >= len(job.awaited or ()):
                room = None
        self._watch(assessment, room.reservations[0] if room else own)
        return room or _AS_IT_IS

    def _plan(self, assessment: Assessment, who: Standing) -> Room | None:
        with self._reservations.planning(who):
            hunt = self.hunt(assessment, Outlasting(), stacked=True)
            if (room := hunt.run()) is None:
                return None
        ends = self._running.facts[ENDS, [self._running.index[task] for task in room.victims]]
        room.reservations = [new := room.reserved(Purpose.WAITING, who, hunt.short)]
        new.line, new.until = NODES, float(ends.max(where=ends < NEVER, initial=-np.inf))
        return room

    def _without_a_plan(self, assessment: Assessment, has_rivals: bool) -> None:
        """Either others' reservations are in the way, or it could never start."""
        others = [job for job in self._reservations.by_job if job is not assessment.job]
        alone = self.hunt(assessment, Outlasting())
        assessment.hopeless = not (others and alone.run())
        if assessment.hopeless:
            alone.waits(assessment.wake, assessment.diagnosis)
        elif has_rivals:
            assessment.line = NODES
        else:
            assessment.wake.topics |= {(Reservations, job) for job in others}

    def _could_use_nodes(self, assessment: Assessment, own: Reservation | None) -> bool:
        """A gang could; under queues, so could a pod for which no one pod's end makes room."""
        job, cause, diagnosis = assessment.job, assessment.cause, assessment.diagnosis
        assert isinstance(cause, NoRoom) and diagnosis is not None
        if cause.total:
            assessment.hopeless = True
        elif isinstance(job, Task):
            assessment.hopeless = not (len(diagnosis.feasible) or diagnosis.evictable().any())
            if self._ledger.tree is None or job.gang or self._due(job) == math.inf:
                return False
        if assessment.hopeless:
            return False
        hunt = self.hunt(assessment, Outlasting())
        if not hunt.possible:
            assessment.hopeless = isinstance(job, Gang)
            hunt.waits(assessment.wake, diagnosis)
        return hunt.possible and bool(own or isinstance(job, Gang) or not hunt.one_exit_will_do())

    def _is_too_much(self, new: Reservation, rivals: list[Reservation]) -> bool:
        ahead = [each for each in rivals if not displaces(new.standing, each.standing)]
        if not ahead or new.job in {each.job for each in self._reservations.in_line(NODES)}:
            return False
        nodes = {node for each in (new, *ahead) for node in each.held}
        return len(nodes) > SHARE * len(self._ledger.cluster.table.names)

    def _elsewhere(self, assessment: Assessment, own: Reservation) -> Mask:
        """The other nodes of its domain."""
        table, key = self._ledger.cluster.table, assessment.want.required
        rows, nodes = [table.rows[n] for n in own.held if n in table.rows], len(table.names)
        domains = table.label(key).values[:nodes] if key else np.ones(nodes)
        mask = np.isin(domains, domains[rows[:1]])
        mask[rows] = False
        return mask

    def _watch(self, assessment: Assessment, own: Reservation) -> None:
        """A holder looks again whenever one of its pods could have room elsewhere."""
        assessment.wake.topics |= _NODE_CHANGES
        elsewhere = partial(self._elsewhere, assessment, own)
        if assessment.arranger is not None:
            assessment.wake.lacks += assessment.arranger.demand.any_slot(within=elsewhere)

    def _quota(self, assessment: Assessment, blocked: Blocked) -> Room | None:
        job, want, running = assessment.job, assessment.want, self._running
        who, line = Standing.of(job, want), blocked.queue.account
        if self._is_too_young(assessment):
            return None
        if (rivals := self._rivals(who, line, 1)) is None:
            assessment.line = line
            return None
        ending = np.flatnonzero(running.reached(Reach(ending=True)) & running.under(blocked.queue))
        ending = ending[np.argsort(running.facts[ENDS, ending], kind="stable")]
        freed = np.cumsum(running.requests([blocked.resource], ending)[0])
        owed = blocked.queue.staying(blocked.resource) + blocked.needed - blocked.limit
        last = int(np.searchsorted(freed, owed))
        if (owed > 0 and last == len(freed)) or not self.hunt(assessment, Outlasting()).possible:
            return None
        new = Reservation(Purpose.QUOTA, who, line=line).with_quota_of(want.cheapest())
        if owed > 0 and (end := float(running.facts[ENDS, ending[last]])) < NEVER:
            new.until = end
        return Room(When.LATER, reservations=[new], ousted=rivals)

    def _due(self, job: Job) -> float:
        if isinstance(job, Gang):
            since = min(task.pod.created or task.seen_at for task in job.pending)
            return since + RESERVE_AFTER_SECONDS
        return self._clock.distant(job.pending[0].seen_at + RESERVE_AFTER_SECONDS)

    def _is_too_young(self, assessment: Assessment) -> bool:
        if (due := self._due(assessment.job)) > self._clock.now:
            assessment.wake.by(due)
        return due > self._clock.now

    def _rivals(self, who: Standing, line: Hashable, places: int) -> list[Reservation] | None:
        """The others that have places, those that it displaces last. None if it may have none."""
        holders = self._reservations.in_line(line)
        others = [each for each in holders if each.job is not who.job]
        others.sort(key=lambda each: (displaces(who, each.standing), each.serial))
        if len(others) < len(holders) or (others and displaces(who, others[-1].standing)):
            return others
        return (
            others if len(others) < places and self._reservations.is_next(who.job, line) else None
        )
