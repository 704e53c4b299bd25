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
    OUTLASTING,
    Purpose,
    Reservation,
    Reservations,
    Standing,
    displaces,
)
from moorage.engine.state.running import DEPARTING, ENDS, Reach
from moorage.engine.state.tasks import NEVER, Gang, Job, Task
from moorage.objects.resources import total_of
from moorage.queues import Blocked

# A job that is younger holds no nodes idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
# A declared total is kept from every node at once, so its gang first waits longer.
RESERVE_SUM_AFTER_SECONDS = 60.0
PLACES = 4
SHARE = 0.2
"""Of the nodes, for all reservations together, unless there is only one."""
_NODE_CHANGES = frozenset((topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"))
_AS_IT_IS = Room(When.LATER)


class TakeBack(Strategy):
    """Interruptible pods may run in reserved room, and go when only they are left in the way."""

    def find(self, assessment: Assessment) -> Room | None:
        if not (guests := assessment.job.staying_guests):
            return None
        return self._search(assessment, self.hunt(assessment, TakingBack(guests)))


class Reserve(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        job, cause = assessment.job, assessment.cause
        own = self._reservations.by_job.get(job)
        own = own if own and own.purpose in OUTLASTING else None
        if isinstance(cause, NoRoom) and cause.total:
            return self._sum(assessment)
        if isinstance(cause, NoRoom):
            sound = own and job.awaited and own.node_version == self._ledger.node_version
            return (
                self._improved(assessment, own) if own and sound else self._nodes(assessment, own)
            )
        if isinstance(cause, OverQuota) and not cause.blocked.frees_by_itself:
            return None
        if own is None and isinstance(cause, OverQuota) and isinstance(job, Gang):
            return self._quota(assessment, cause.blocked)
        if own is None:
            return None
        if isinstance(cause, OverQuota) and self._quota_free_at(assessment, cause.blocked) is None:
            return None
        if own.node_version != self._ledger.node_version and not self._could_fit(assessment):
            return None
        assessment.wake.topics |= _NODE_CHANGES
        return _AS_IT_IS

    def _nodes(self, assessment: Assessment, own: Reservation | None) -> Room | None:
        if not self._could_use_nodes(assessment, own) or self._is_too_young(assessment):
            return None
        who = Standing.of(assessment.job, assessment.want)
        kept = _AS_IT_IS if own and own.purpose is not Purpose.WAITING else None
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
            hunt = self.hunt(assessment, Outlasting(assessment.job), stacked=True)
            if (room := hunt.run()) is None:
                return None
        ends = self._running.facts[ENDS, [self._running.index[task] for task in room.victims]]
        room.reservations = [new := room.reserved(Purpose.WAITING, who, hunt.short)]
        new.line, new.until = NODES, float(ends.max(where=ends < NEVER, initial=-np.inf))
        return room

    def _without_a_plan(self, assessment: Assessment, has_rivals: bool) -> None:
        """Either others' reservations are in the way, or it could never start."""
        others = [job for job in self._reservations.by_job if job is not assessment.job]
        alone = self.hunt(assessment, Outlasting(assessment.job))
        assessment.hopeless = not (others and alone.run())
        if assessment.hopeless:
            alone.waits(assessment.wake, assessment.diagnosis)
        elif has_rivals:
            assessment.line = NODES
        else:
            assessment.wake.topics |= {(Reservations, job) for job in others}

    def _could_use_nodes(self, assessment: Assessment, own: Reservation | None) -> bool:
        """A gang could; under queues, so could a pod for which no one pod's end makes room."""
        job, diagnosis = assessment.job, assessment.diagnosis
        assert diagnosis is not None
        if isinstance(job, Task):
            assessment.hopeless = not (len(diagnosis.feasible) or diagnosis.evictable().any())
            if self._ledger.tree is None or job.gang or self._due(job) == math.inf:
                return False
        if assessment.hopeless:
            return False
        hunt = self.hunt(assessment, Outlasting(assessment.job))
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

    def _sum(self, assessment: Assessment) -> Room | None:
        """One gang at a time keeps its declared total free, wherever that comes free."""
        job, want, running = assessment.job, assessment.want, self._running
        needs = total_of([job.to_come, *(task.pod.requests for task in want.cheapest())])
        needs = {name: needs[name] for name in job.to_come}
        going = running.reached(Reach(ending=True)) | running.in_state(DEPARTING)
        coming = running.usage(list(needs), going).sum(axis=1).tolist()
        assessment.hopeless = any(
            amount > self._ledger.free_in_sum(name) + more
            for (name, amount), more in zip(needs.items(), coming, strict=True)
        )
        if assessment.hopeless:
            return None
        due = self._clock.distant(_waiting_since(job) + RESERVE_SUM_AFTER_SECONDS)
        if due > self._clock.now:
            assessment.wake.by(due)
            return None
        if (rivals := self._rivals(who := Standing.of(job, want), Purpose.SUM, 1)) is None:
            assessment.line = Purpose.SUM
            return None
        assessment.wake.topics |= _NODE_CHANGES
        new = Reservation(Purpose.SUM, who, line=Purpose.SUM).with_quota_of(want.cheapest())
        new.demand = needs
        return Room(When.LATER, reservations=[new], ousted=rivals)

    def _quota(self, assessment: Assessment, blocked: Blocked) -> Room | None:
        job, want = assessment.job, assessment.want
        who, line = Standing.of(job, want), blocked.account or blocked.queue.account
        if self._is_too_young(assessment):
            return None
        if (rivals := self._rivals(who, line, 1)) is None:
            assessment.line = line
            return None
        until = self._quota_free_at(assessment, blocked)
        if until is None or not self._could_fit(assessment):
            return None
        assessment.wake.topics |= _NODE_CHANGES
        new = Reservation(Purpose.QUOTA, who, until=until, line=line).with_quota_of(want.cheapest())
        return Room(When.LATER, reservations=[new], ousted=rivals)

    def _could_fit(self, assessment: Assessment) -> bool:
        hunt = self.hunt(assessment, Outlasting(assessment.job))
        if not hunt.possible:
            hunt.waits(assessment.wake, None)
        return hunt.possible

    def _quota_free_at(self, assessment: Assessment, blocked: Blocked) -> float | None:
        """As `Reservation.until`. None if services hold too much of it."""
        running = self._running
        going = running.reached(Reach(ending=True))
        going[[running.index[task] for task in assessment.job.staying_guests]] = True
        ending = np.flatnonzero(going & running.under(blocked.queue))
        used = blocked.queue.staying(blocked.resource)
        if blocked.kind != "queue":
            asks = [running.tasks[index].ask for index in ending]
            leaving = (task.ask for task in self._ledger.departing if task.ask)
            used = blocked.used - sum(
                ask.resources.get(blocked.resource, 0)
                for ask in leaving
                if blocked.account in ask.application.accounts
            )
            ending = ending[
                np.array([blocked.account in ask.application.accounts for ask in asks], bool)
            ]
        ending = ending[np.argsort(running.facts[ENDS, ending], kind="stable")]
        freed = np.cumsum(running.requests([blocked.resource], ending)[0])
        owed = used + blocked.needed - blocked.limit
        if owed <= 0:
            return -math.inf
        if (last := int(np.searchsorted(freed, owed))) == len(freed):
            return None
        end = float(running.facts[ENDS, ending[last]])
        return end if end < NEVER else -math.inf

    def _due(self, job: Job) -> float:
        if isinstance(job, Gang):
            return _waiting_since(job) + RESERVE_AFTER_SECONDS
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


def _waiting_since(job: Job) -> float:
    return min(task.pod.created or task.seen_at for task in job.pending)
