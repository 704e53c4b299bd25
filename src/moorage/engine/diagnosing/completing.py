"""Adds the details to a cause. Deciding and explaining both go through here, and so agree."""

import math
from dataclasses import replace

from moorage.cluster.nodes import Nodes
from moorage.engine.causes import Assessed, Cause, NoRoom, OverQuota, QuotaReserved
from moorage.engine.details import (
    BesideDaemons,
    ClosedByWindow,
    Detail,
    MaySplit,
    Misfit,
    OnlyDrivers,
    Services,
)
from moorage.engine.diagnosing.holders import Holders, Holding
from moorage.engine.diagnosing.misfits import emptied, misfit, volume_misfit
from moorage.engine.diagnosing.shields import Shields
from moorage.engine.making_room.preempt import ask_post_filter
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.assessment import Assessment
from moorage.engine.placing.demand import Demand
from moorage.engine.placing.flavors import Billing, Flavors
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.placing.placer import Placer
from moorage.engine.placing.slips import slips_of
from moorage.engine.state import running as pods
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Task
from moorage.framework.profile import VOLUMES
from moorage.jobs.dependents import depends_on
from moorage.queues import Blocked


class Diagnoser(EnginePart):
    def __init__(self, state: SharedState, placer: Placer, making_room: MakingRoom) -> None:
        super().__init__(state)
        self._placer = placer
        self._flavors = Flavors(state, placer)
        self._reclaim = making_room.strategy(Reclaim)

    def complete(self, assessment: Assessment) -> Cause:
        cause, lead = assessment.cause, assessment.want.tasks[0]
        if not isinstance(cause, Assessed):
            return cause
        if isinstance(cause, NoRoom) and cause.reserved_for and not self._would_fit(assessment):
            cause, assessment.reserved_by = replace(cause, reserved_for=""), ()
        if isinstance(cause, NoRoom) and assessment.alternatives[1:]:
            cause = self._quota_instead(assessment) or cause
        found: list[Detail] = []
        splits = cause.outlook == "never" and self._fits_when_split(assessment)
        if (splits or cause.outlook != "never") and (impossible := self._misfit(assessment)):
            found.append(impossible)
        elif splits:
            found.append(MaySplit())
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

    def holding(self, assessment: Assessment) -> Holding:
        return Holders(self._state, self._reclaim, self._shields(assessment)).find(assessment)

    def victims(self, assessment: Assessment) -> list[Task] | None:
        """Whom the job would evict to start, once its delay is up. None if it could not."""
        for each in assessment.each_flavor:
            self._flavors.take(each.billing)
            ask_post_filter(each)
            if each.cause.outlook == "never" or isinstance(each.cause, QuotaReserved):
                continue
            for rules in self._shields(each).rights:
                if room := self._reclaim.hunt(each, rules).run():
                    return room.victims
        return None

    def _would_fit(self, assessment: Assessment) -> bool:
        """But for reservations. Slots have said so, and they know nothing of affinity."""
        want, arranger, reservations = assessment.want, assessment.arranger, self._reservations
        if (
            arranger is None
            or want.count == 1
            or self._placer.pipeline(want.tasks[0]).profile.extenders
        ):
            return True
        if arranger.demand.plain and not arranger.demand.kinds[1:]:
            return True
        respected, reservations.respected = reservations.respected, ()
        try:
            with self._holds.trial(want.tasks):
                return bool(arranger.plan(want).placed)
        finally:
            reservations.respected = respected

    def _quota_instead(self, assessment: Assessment) -> OverQuota | None:
        """If the flavours that it has quota for could never hold it, it waits for another's."""

        def could_hold(each: Assessment) -> bool:
            demand = self._demand(each, each.billing)
            return misfit(Nodes(self._ledger.cluster), demand, each.job, each.want) is None

        for each in () if could_hold(assessment) else assessment.alternatives:
            cause = each.cause
            if isinstance(cause, OverQuota) and cause.outlook == "not_yet" and could_hold(each):
                return cause
        return None

    def _shields(self, assessment: Assessment) -> Shields:
        self._arranger(assessment)
        return Shields(self._state, self._reclaim, assessment)

    def _arranger(self, assessment: Assessment) -> Arranger:
        if assessment.arranger is None:
            assessment.arranger = Arranger(self._state, self._placer, assessment.want)
        return assessment.arranger

    def _misfit(self, assessment: Assessment) -> Misfit | None:
        """On all nodes, or else on those of each flavour for which it has quota enough."""
        nodes, job, want = Nodes(self._ledger.cluster), assessment.job, assessment.want
        found = misfit(nodes, demand := self._demand(assessment, {}), job, want)
        if not found and self._checks_volumes(want.tasks[0]):
            found = volume_misfit(self._ledger.cluster, demand, want)
        if found or not assessment.billing or self._splits(assessment):
            return found
        allowed = [each for each in assessment.each_flavor if each.cause.outlook != "never"]
        misfits = [misfit(nodes, self._demand(each, each.billing), job, want) for each in allowed]
        return misfits[0] if misfits and all(misfits) else None

    def _checks_volumes(self, task: Task) -> bool:
        return any(step.name == VOLUMES for step in self._placer.pipeline(task).profile.filter)

    def _beside_daemons(self, assessment: Assessment) -> Misfit | None:
        """Counts those that are in no queue and that it does not outrank, so cannot evict."""
        running, want = self._running, assessment.want
        fixed = (running.facts[pods.DAEMON] > 0) & running.in_state(pods.STAYING)
        fixed &= running.numbers[pods.LEAF] == 0
        fixed &= running.facts[pods.PRIORITY] >= max(task.priority for task in want.tasks)
        if not fixed.any() or want.tasks[0].pod.belongs_to_its_node:
            return None
        nodes, demand = Nodes(self._ledger.cluster), self._demand(assessment, {})
        found = misfit(nodes, demand, assessment.job, want, running.usage(demand.names, fixed))
        return found and BesideDaemons(found)

    def _demand(self, assessment: Assessment, billing: Billing) -> Demand:
        """Whatever the windows."""
        if not (self._state.windows.by_node or assessment.billing):
            return self._arranger(assessment).demand

        def pipeline(task: Task) -> Pipeline:
            whole, choice = self._placer.whole_pipeline(task), billing.get(task)
            return self._placer.confined(whole, choice) if choice else whole

        return Demand(self._ledger.cluster, pipeline, assessment.want, windows=False)

    def _splits(self, assessment: Assessment) -> bool:
        return bool(assessment.alternatives[1:]) and self._flavors.may_split(assessment.want)

    def _fits_when_split(self, assessment: Assessment) -> bool:
        """For a gang that is too large for the quota of each flavour: if it is not for all."""
        bounds = {
            each.cause.blocked.resource: each.cause.blocked
            for each in reversed(assessment.each_flavor)
            if isinstance(each.cause, OverQuota) and "@" in each.cause.blocked.resource
        }
        count = assessment.want.count
        pods = sum(each.limit * count // each.needed for each in bounds.values())
        return self._splits(assessment) and pods >= count

    def _window(self, assessment: Assessment) -> ClosedByWindow | None:
        """If it would have room but for windows, or cannot do without the nodes that they close."""
        if not self._state.windows.by_node:
            return None
        want, demand = assessment.want, self._arranger(assessment).demand
        unbound = self._demand(assessment, assessment.billing)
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
        shields = self._shields(assessment)
        services = (running.facts[pods.STAYS] > 0) & running.in_state(pods.STAYING)
        lasting = services.any() and not shields.would_do(~services)
        if lasting and (impossible := self._beside_daemons(assessment)):
            return [impossible]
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
