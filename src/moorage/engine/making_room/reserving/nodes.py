"""Keeping nodes for a job as they empty, so that smaller ones cannot starve it."""

import math
from functools import partial

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.causes import NoRoom, QuotaReserved
from moorage.engine.making_room.reserving.lines import (
    AS_IT_IS,
    NODE_CHANGES,
    Reserving,
)
from moorage.engine.making_room.room import Room
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import Outlasting, TakingBack
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import topics
from moorage.engine.state.reservations import NODES, Purpose, Reservation, Reservations, places_in
from moorage.engine.state.running import ENDS
from moorage.engine.state.standing import Standing, displaces
from moorage.engine.state.tasks import NEVER, Gang, Task

PLACES = places_in(NODES)
SHARE = 0.2
"""Of the nodes, for all reservations together, unless there is only one."""


class TakeBack(Strategy):
    """Guests may run in reserved room, and go when only they are left in the way.

    A guest is interruptible, or came in on its queue's default limit and has outrun it.
    """

    def find(self, assessment: Assessment) -> Room | None:
        if isinstance(assessment.cause, QuotaReserved):  # evicting would not make it its turn
            return None
        guests, overdue = [], []
        for task in assessment.job.staying_guests:
            if task.interruptible:
                guests.append(task)
            elif task.overdue_at <= self._clock.now:
                overdue.append(task)
                assessment.wake.topics.add(topics.POD_LEFT)  # lacks do not count these as gone
            else:
                assessment.wake.by(self._clock.distant(task.overdue_at))
        if not (guests or overdue):
            return None
        rules = TakingBack(guests + overdue, overdue)
        return self._search(assessment, self.hunt(assessment, rules))


class ReserveNodes(Reserving):
    def find(self, assessment: Assessment) -> Room | None:
        job, cause, own = assessment.job, assessment.cause, self._own(assessment.job)
        if not isinstance(cause, NoRoom) or cause.total:
            return None
        if own and job.awaited and own.node_version == self._ledger.node_version:
            return self._improved(assessment, own)
        return self._nodes(assessment, own)

    def _nodes(self, assessment: Assessment, own: Reservation | None) -> Room | None:
        if not self._could_use_nodes(assessment, own) or self._is_too_young(assessment):
            return None
        who = Standing.of(assessment.job, assessment.want)
        kept = AS_IT_IS if own and own.purpose is not Purpose.WAITING else None
        in_leaf = self._reservations.in_line(who.leaf) if who.leaf else ()
        fellows = [each for each in in_leaf if each.job is not who.job]
        if not all(displaces(who, each.standing) for each in fellows):
            assessment.line = who.leaf
            return kept
        rivals = self._rivals(who, NODES)
        room = None if rivals is None else self._plan(assessment, who)
        if rivals is not None and room is None:
            self._without_a_plan(assessment, bool(rivals))
            return None if assessment.hopeless else kept
        if rivals is None or room is None or self._is_too_much(room.reservations[0], rivals):
            assessment.line = NODES
            return kept
        room.ousted = fellows or rivals[PLACES - 1 :]
        self._watch(assessment, room.reservations[0])
        return room

    def _improved(self, assessment: Assessment, own: Reservation) -> Room:
        """Moving a reservation throws away the wait so far, so it moves only for a shorter one."""
        job, arranger, room = assessment.job, assessment.arranger, None
        if arranger is None:
            self._watch(assessment, own)
            return AS_IT_IS
        free, elsewhere = arranger.free(), self._elsewhere(assessment, own)
        if any(kind.slots(free)[elsewhere].any() for kind in arranger.demand.kinds):
            room = self._plan(assessment, Standing.of(job, assessment.want))
        if room is not None:
            sure = all(task.lasts < math.inf for task in room.victims)
            sooner = sure and room.reservations[0].until < own.until
            if not sooner and len(room.victims + room.departing) >= len(job.awaited or ()):
                room = None
        self._watch(assessment, room.reservations[0] if room else own)
        return room or AS_IT_IS

    def _plan(self, assessment: Assessment, who: Standing) -> Room | None:
        with self._reservations.planning(who):
            hunt = self.hunt(assessment, Outlasting(assessment.job), stacked=True)
            if (room := hunt.run()) is None:
                return None
        ends = self._running.facts[ENDS, [self._running.index[task] for task in room.victims]]
        room.reservations = [new := room.reserved(Purpose.WAITING, who, hunt.short)]
        new.line, new.until = NODES, float(ends.max(where=ends < NEVER, initial=-np.inf))
        new.expires = self._state.windows.closing_time(assessment.want.tasks, new.held)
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
        assert assessment.arranger is not None
        mask = assessment.arranger.demand.domains(assessment.want.required, None, [*own.held]) > 0
        rows = self._ledger.cluster.table.rows
        mask[[rows[node] for node in own.held if node in rows]] = False
        return mask

    def _watch(self, assessment: Assessment, own: Reservation) -> None:
        """A holder looks again whenever one of its pods could have room elsewhere."""
        assessment.wake.topics |= NODE_CHANGES
        assessment.wake.by(own.expires)
        elsewhere = partial(self._elsewhere, assessment, own)
        if assessment.arranger is not None:
            assessment.wake.lacks += assessment.arranger.demand.any_slot(within=elsewhere)
