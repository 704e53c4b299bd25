"""Whether a job can start now, and if not, why. Deciding and explaining both ask this."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from moorage.cluster.columns import Floats
from moorage.engine.causes import Cause, NoRoom, Note, OverQuota, QuotaReserved, Tally, shortage
from moorage.engine.placing.arranging import Arranger, Plan
from moorage.engine.placing.demand import Demand, Kind
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.flavors import Billing, Flavors
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.lacks import slots_in
from moorage.engine.state.reservations import Reservation, Reservations
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, HoldKind, Job, Task, Want, may_preempt
from moorage.objects.kinds import Namespace
from moorage.objects.resources import total_of
from moorage.queues.accounts import easing, find_blocked_with
from moorage.queues.preemption import guarantor

_REWORDING = frozenset((topics.NODE_ADDED, "taints", "unschedulable", "allocatable"))

BeforePlacing = Callable[[Want, Mapping[Task, str]], None]
"""Called once quota admits the pods, with the nodes that are held for them."""


@dataclass
class Assessment:
    """Of a job that cannot start now."""

    job: Job
    want: Want
    cause: Cause
    stuck: Task | None = None
    """If the nodes are the cause, the first pod that found none."""
    diagnosis: Diagnosis | None = None
    """Of that pod."""
    arranger: Arranger | None = None
    wake: Wake = field(default_factory=Wake)
    """What could change the answer. Each way of making room adds what it waits for."""
    notes: list[Note] = field(default_factory=list)
    """What those add to the message."""
    below: int | None = None
    """The priority below which a plugin lets it evict, where there are no queues."""
    reserved_by: Sequence[Job] = ()
    """If it waits for what is reserved, the jobs that have done that."""
    hopeless: bool = False
    """It would not start however many pods ended."""
    line: Hashable = None
    """In which it waits for a reservation."""
    held: Mapping[Task, str] = field(default_factory=dict)
    """The nodes that were held for its pods."""
    billing: Billing = field(default_factory=dict)
    """The flavours that its pods were tried as."""
    alternatives: Sequence["Assessment"] = ()
    """The assessment of each billing tried, this one among them. They share one `wake`."""

    @property
    def each_flavor(self) -> Sequence["Assessment"]:
        return self.alternatives or (self,)

    @property
    def never_preempts(self) -> bool:
        return not may_preempt(self.want.tasks)


class Assessor(EnginePart):
    """Asks the quota, and then the nodes."""

    def __init__(self, state: SharedState, placer: Placer) -> None:
        super().__init__(state)
        self._placer = placer
        self.flavors = Flavors(state, placer)

    def assess(
        self, job: Job, want: Want, *, keep: bool, before_placing: BeforePlacing | None = None
    ) -> Sequence[Task] | Assessment:
        """The pods that fit, or why too few do. They stay placed only with `keep`."""
        failed, tree = [], self._ledger.tree
        for billing in self.flavors.billings(job, want) if tree and tree.flavored else ():
            self.flavors.take(billing)
            found = self._assess(job, want, keep, before_placing)
            if not isinstance(found, Assessment):
                return found
            found.billing = billing
            failed.append(found)
        return self._nearest(failed) if failed else self._assess(job, want, keep, before_placing)

    def _nearest(self, failed: list[Assessment]) -> Assessment:
        """The flavour that came nearest to starting. It waits for whatever would help any."""
        best = min(failed, key=_distance)
        wake, want = best.wake, best.want
        wake.topics |= {topics.NODE_ADDED, "labels", "taints", "unschedulable"}
        if best.held:  # it was tried only as the flavours of those nodes
            wake.by(self._clock.now)
        for other in failed:
            if other is not best:
                wake.add(other.wake)
                if isinstance(other.cause, OverQuota):
                    wake.when(other.cause.blocked.queue, other.cause.blocked.has_cleared)
                    wake.topics |= set() if other.cause.blocked.queue.spec else {Namespace}
            other.wake = wake
        if failed[1:] and self.flavors.may_split(want):
            demand = Demand(self._ledger.cluster, self._placer.whole_pipeline, want)
            wake.lacks += demand.lacks(want, demand.free()) if not _distance(best) else []
            for application in dict.fromkeys(
                task.ask.application for task in want.tasks if task.ask
            ):
                for account in application.bounded:  # more of any flavour may allow another split
                    wake.when(account.queue, easing(account, application.queue))
        if isinstance(best.cause, OverQuota) and failed[1:] and "@" in best.cause.blocked.resource:
            best.cause = OverQuota(best.cause.blocked._replace(of_several=True))
        if isinstance(best.cause, NoRoom) and failed[1:] and _is_of_one_flavor(best):
            causes = [
                (each.billing, each.cause) for each in (best, *filter(_is_of_one_flavor, failed))
            ]
            best.cause = replace(best.cause, tally=self.flavors.tally(causes))
        best.alternatives = failed
        self.flavors.take(best.billing)
        return best

    def _assess(
        self, job: Job, want: Want, keep: bool, before_placing: BeforePlacing | None
    ) -> Sequence[Task] | Assessment:
        confined = want.required or want.preferred or want.parts
        if keep and type(job) is Task and job.hold is None and not confined:
            return self._assess_pod(job, want, before_placing)
        held = {task: task.hold.placed.node for task in want.tasks if task.hold}
        assessment = self._assess_group(job, want, held, keep, before_placing)
        if isinstance(assessment, Assessment):
            assessment.held = held
        return assessment

    def _assess_group(
        self,
        job: Job,
        want: Want,
        held: Mapping[Task, str],
        keep: bool,
        before_placing: BeforePlacing | None,
    ) -> Sequence[Task] | Assessment:
        paid = all(task.hold and task.hold.kind is HoldKind.SLOT for task in want.tasks)
        with self._holds.trial(want.tasks) as trial:
            if not paid and (found := self._quota(job, want, want.cheapest(), bool(held))):
                return found
            if before_placing:
                before_placing(want, held)
            arranger, plan = Arranger(self._state, self._placer, want), Plan()
            arranger.promised = held
            if arranger.demand.hosts(want, arranger.free()).any():
                if found := self._totals(job, want):
                    return found
                plan = arranger.plan(want)
            if not plan.placed:
                return self._no_room(job, want, plan, arranger)
            if not paid and (found := self._quota(job, want, plan.placed, bool(held))):
                return found
            if keep:
                trial.keep()
        if keep:
            self._use_up(held, plan.placed)
        return plan.placed

    def _assess_pod(
        self, task: Task, want: Want, before_placing: BeforePlacing | None
    ) -> Sequence[Task] | Assessment:
        """The common case, which needs no trial."""
        if task.ask is not None and (found := self._quota(task, want, want.tasks, False)):
            return found
        if before_placing:
            before_placing(want, {})
        if (row := self._placer.find(task)) is None:
            arranger = Arranger(self._state, self._placer, want)
            return self._no_room(task, want, Plan(stuck=task), arranger)
        if self._reservations.respected and (found := self._totals(task, want)):
            return found
        self._placer.put(task, row)
        return want.tasks

    def _quota(self, job: Job, want: Want, tasks: Sequence[Task], held: bool) -> Assessment | None:
        # A job that has evicted has had its turn, or its victims' replacements would go before it.
        rest, blocked = job.to_come, self._ledger.blocked(tasks, had_turn=held)
        if rest and not blocked:
            blocked = find_blocked_with([task.ask for task in tasks if task.ask], rest)
        if blocked:
            return Assessment(job, want, OverQuota(blocked))
        if self._reservations.respected and (kept := self._reservations.holding_quota(tasks, rest)):
            wake = Wake({(Reservations, holder) for holder in kept.holders})
            wake.when(kept.account.queue, kept.is_free)
            asks = [task.ask for task in tasks if task.ask]
            if guarantor(asks, rest) is None:  # once within its guarantee, it may pass a borrower
                for queue in (
                    each for each in asks[0].application.queue.lineage if each.guaranteed
                ):
                    wake.when(queue, lambda: guarantor(asks, rest) is not None)
            return Assessment(
                job, want, QuotaReserved(kept.holders[0].title), wake=wake, reserved_by=kept.holders
            )
        return None

    def _use_up(self, held: Mapping[Task, str], placed: Sequence[Task]) -> None:
        """The job is placed, so whatever else was held for it is free again."""
        for task in held.keys() - placed:
            self._ledger.settle(task, False)
        for task, node in held.items():
            # Even where it is used: unlike a hold, a pod can be evicted.
            self._ledger.changes.task(task, node, freed=True)
            if not task.placed or task.placed.node != node:
                self._backlog.notify(topics.POD_LEFT)

    def needed_in_sum(self, job: Job, want: Want) -> dict[str, int]:
        """What the nodes must have free in all, if that is more than these pods request."""
        own, others = job.to_come, self._reservations.totals()
        if not (own or others):
            return {}
        needs = total_of([own, *(task.pod.requests for task in want.cheapest())])
        return {
            name: n + others.get(name, 0) for name, n in needs.items() if name in {*own, *others}
        }

    def _totals(self, job: Job, want: Want) -> Assessment | None:
        for name, amount in self.needed_in_sum(job, want).items():
            if amount > self._ledger.free_in_sum(name):
                return self._short_in_sum(job, want, name, amount)
        return None

    def _short_in_sum(self, job: Job, want: Want, name: str, amount: int) -> Assessment:
        holders = [
            each.job for each in self._reservations.respected if each.in_sum and name in each.demand
        ]
        wake = Wake({topics.NODE_ADDED, "allocatable", *((Reservations, each) for each in holders)})
        wake.when(topics.POD_LEFT, lambda: amount <= self._ledger.free_in_sum(name))
        task, diagnosis = want.tasks[0], self._placer.diagnose(want.tasks[0])
        cause = NoRoom(diagnosis.tally(), (), job.gang_name, want.count)
        if isinstance(job, Gang) and job.spec and name in job.to_come:
            cause = replace(cause, total=(name, job.spec.total[name]))
        else:
            cause = replace(cause, reserved_for=holders[0].title)
        reserved_by = holders if cause.reserved_for else ()
        return Assessment(job, want, cause, task, diagnosis, None, wake, reserved_by=reserved_by)

    def _no_room(self, job: Job, want: Want, plan: Plan, arranger: Arranger) -> Assessment:
        demand, free = arranger.demand, arranger.free()
        unmet = next(demand.unmet(want, free), None)
        task = plan.stuck or (unmet.kind if unmet else demand.kinds[0]).tasks[0]
        diagnosis = plan.diagnosis or self._placer.diagnose(task)
        # These supply nothing that its lack would miss, but they change what it is told.
        wake = Wake(diagnosis.wake_topics() & _REWORDING, lacks=demand.lacks(want, free))
        if unmet is None and not (demand.plain and len(demand.kinds) == 1):
            wake.topics = diagnosis.wake_topics()
            wake.topics |= {topics.POD_LEFT, "labels"} if task.gang else set()
            wake.lacks = wake.lacks if demand.plain else []
        tally = diagnosis.tally()
        plugins = tuple(step.name for step in diagnosis.steps)
        kind, whole = demand.kind_of[task], demand.free()
        topology = _topology(want) if len(diagnosis.feasible) else ""
        if unmet and len(diagnosis.feasible) and unmet.kind.slots(whole).sum() < unmet.pods:
            topology = ""
            tally = _once_filled(tally, kind, demand.names, whole[:, diagnosis.feasible])
            filters = self._placer.pipeline(task).profile.filter
            plugins = tuple(dict.fromkeys((*plugins, *(s.name for s in filters if s.room_needed))))
        cause = NoRoom(tally, plugins, job.gang_name, want.count, topology)
        if unmet and unmet.pods == want.count > 1 and len(diagnosis.feasible) and demand.plain:
            cause.fitting = min(demand.most(unmet, whole), want.count - 1)
        if holders := self._in_the_way(want, arranger, whole) if len(diagnosis.feasible) else []:
            others = f" and {len(holders) - 1} more" if holders[1:] else ""
            cause = replace(cause, reserved_for=holders[0].job.title + others)
            wake.topics |= {(Reservations, each.job) for each in holders}
        ahead = [each.job for each in holders]
        return Assessment(job, want, cause, task, diagnosis, arranger, wake, reserved_by=ahead)

    def _in_the_way(self, want: Want, arranger: Arranger, whole: Floats) -> list[Reservation]:
        """The reservations but for which there would be slots enough."""
        reservations, demand = self._reservations, arranger.demand
        if not reservations.respected or not (domains := demand.hosts(want, whole)).any():
            return []
        usable = (domains > 0) & np.any([kind.slots(whole) > 0 for kind in demand.kinds], axis=0)
        claims = (
            (each, reservations.claimed(demand.names, [each])) for each in reservations.respected
        )
        return [each for each, claim in claims if claim is not None and claim[:, usable].any()]


def _distance(assessment: Assessment) -> int:
    """0 if only the nodes stop it, and more the longer its quota would."""
    cause = assessment.cause
    return 2 + cause.blocked.never if isinstance(cause, OverQuota) else type(cause) is not NoRoom


def _is_of_one_flavor(assessment: Assessment) -> bool:
    return len(set(assessment.billing.values())) == 1


def _topology(want: Want) -> str:
    return want.required or next(filter(None, map(_topology, want.parts)), "")


def _once_filled(tally: Tally, kind: Kind, names: Sequence[str], free: Floats) -> Tally:
    """With the reasons that the feasible nodes would give once its fellows had filled them."""
    reasons = dict(tally.reasons)
    left = free - np.outer(kind.vector, slots_in(free, kind.vector))
    for name, count in zip(names, (left < kind.vector[:, None]).sum(axis=1).tolist(), strict=True):
        if count and kind.needs.get(name):
            reason = shortage(name)
            reasons[reason] = reasons.get(reason, 0) + count
    return replace(tally, reasons=reasons)
