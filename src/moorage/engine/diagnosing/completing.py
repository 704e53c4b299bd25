"""Adds the details to a cause. Deciding and explaining both go through here, and so agree."""

import math
from dataclasses import replace

from moorage.cluster.nodes import Nodes
from moorage.engine.causes import Assessed, Cause, NoRoom, OverQuota
from moorage.engine.details import ClosedByWindow, Detail, Misfit, OnlyDrivers, Services
from moorage.engine.diagnosing.misfits import emptied, misfit
from moorage.engine.diagnosing.shields import Shields
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.assessment import Assessment
from moorage.engine.placing.demand import Demand
from moorage.engine.placing.placer import Placer
from moorage.engine.placing.slips import slips_of
from moorage.engine.state import running as pods
from moorage.engine.state import topics
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.jobs.dependents import depends_on
from moorage.queues import Blocked

_NODE_CHANGES = (topics.NODE_ADDED, "labels", "taints", "unschedulable", "allocatable")


class Diagnoser(EnginePart):
    def __init__(self, state: SharedState, placer: Placer, making_room: MakingRoom) -> None:
        super().__init__(state)
        self._placer = placer
        self._reclaim = making_room.strategy(Reclaim)

    def complete(self, assessment: Assessment) -> Cause:
        cause, lead = assessment.cause, assessment.want.tasks[0]
        if not isinstance(cause, Assessed):
            return cause
        found: list[Detail] = []
        if cause.outlook != "never" and (impossible := self._misfit(assessment)):
            found.append(impossible)
            for topic in _NODE_CHANGES:
                assessment.wake.when(topic, lambda: self._misfit(assessment) != impossible)
        elif isinstance(cause, NoRoom) and not cause.reserved_for:
            window = self._window(assessment)
            found += [window] if window else self._of_room(assessment, cause)
        elif isinstance(cause, OverQuota) and depends_on(lead.pod) and _jammed(cause.blocked):
            found.append(OnlyDrivers(cause.blocked.queue.path))
        cause = replace(cause, details=(*slips_of(lead), *found))
        if isinstance(cause, NoRoom):
            plain = lead.gang is None and self._ledger.tree is None
            cause = replace(cause, notes=() if lead.gang else assessment.notes, plain=plain)
        return cause

    def shields(self, assessment: Assessment) -> Shields:
        self._arranger(assessment)
        return Shields(self._state, self._reclaim, assessment)

    def _arranger(self, assessment: Assessment) -> Arranger:
        if assessment.arranger is None:
            assessment.arranger = Arranger(self._state, self._placer, assessment.want)
        return assessment.arranger

    def _misfit(self, assessment: Assessment) -> Misfit | None:
        demand = self._without_windows(assessment)
        return misfit(Nodes(self._ledger.cluster), demand, assessment.job, assessment.want)

    def _without_windows(self, assessment: Assessment) -> Demand:
        if not self._state.windows.by_node:
            return self._arranger(assessment).demand
        return Demand(self._ledger.cluster, self._placer.pipeline, assessment.want, windows=False)

    def _window(self, assessment: Assessment) -> ClosedByWindow | None:
        """If it would have room but for windows, or cannot do without the nodes that they close."""
        want, demand = assessment.want, self._arranger(assessment).demand
        if (unbound := self._without_windows(assessment)) is demand:
            return None
        nodes, free = Nodes(self._ledger.cluster), demand.free()
        room_now = unbound.hosts(want, free).any() and not demand.hosts(want, free).any()
        if not room_now and demand.hosts(want, emptied(nodes, demand)).any():
            return None
        closed, rows = unbound.nodes() & ~demand.nodes(), self._ledger.cluster.table.rows
        windows = self._state.windows.by_node.items()
        ends = (window.end for node, window in windows if node in rows and closed[rows[node]])
        return ClosedByWindow(min(ends, default=math.inf))

    def _of_room(self, assessment: Assessment, cause: NoRoom) -> list[Detail]:
        diagnosis, running = assessment.diagnosis, self._running
        if cause.total or not (
            diagnosis and (len(diagnosis.feasible) or diagnosis.evictable().any())
        ):
            return []  # no pod is in its way
        if not self._ledger.undo.recording:  # a question has done so before its trial
            running.refresh()
        shields = self.shields(assessment)
        services = (running.facts[pods.STAYS] > 0) & running.in_state(pods.STAYING)
        lasting = services.any() and not shields.would_do(~services)
        return [shields.main(), Services()] if lasting else [shields.main()]


def _jammed(blocked: Blocked) -> bool:
    """Whether applications that each run a driver alone leave too little for any executor."""
    if not blocked.frees_by_itself or blocked.account is None:
        return False
    held, least, drivers = 0, blocked.needed, 0
    for application in (a for queue in blocked.queue.walk() for a in queue.applications.values()):
        if not application.charged or blocked.account not in application.accounts:
            continue
        last = next(reversed(application.asks))
        if application.charged == 1 and not last.charged and depends_on(last.pod):
            held, drivers = held + application.used.get(blocked.resource, 0), drivers + 1
            least = min(least, last.resources.get(blocked.resource, 0))
    return drivers > 1 and held + least > blocked.limit
