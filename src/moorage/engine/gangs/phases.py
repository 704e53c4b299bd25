"""The life of a gang: gathering its members, starting it, and giving up on it.

Events only mark a gang for review. A review looks at the members as they are now and does
whatever is due, so a restart needs no recovery code of its own.
"""

import math
from collections import Counter
from collections.abc import Sequence

from moorage.engine.actions import FailPod
from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import (
    Cause,
    Failure,
    Gathering,
    OverQuota,
    SpareMember,
    TimedOut,
    TooFewMembers,
    UnusableGang,
)
from moorage.engine.gangs.membership import Memberships
from moorage.engine.gangs.placeholders import Placeholders
from moorage.engine.gangs.status import status_of
from moorage.engine.state.clock import Alarms
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import NOTHING, Gang, Phase, Task, Want
from moorage.jobs.conventions import read_job
from moorage.jobs.model import GOES_WHOLE, STARTS_WITH, Disruption, JobError, JobSpec, MissingGroup

# Members usually arrive in a burst. After this long without one, the rest are taken to be missing.
PAUSE_SECONDS = 2.0


class Gangs(EnginePart):
    """Reviews gangs, moves each from one `Phase` to the next, and offers it to the backlog."""

    def __init__(
        self,
        state: SharedState,
        attempts: Attempts,
        placeholders: Placeholders,
        memberships: Memberships,
    ) -> None:
        super().__init__(state)
        self._attempts = attempts
        self.placeholders = placeholders
        self._memberships = memberships
        self.scheduler_names: tuple[str, ...] = ()
        self._alarms: Alarms[Gang] = Alarms()
        self.next_time = self._alarms.next_time
        self.complete_at = -math.inf
        """When the driver last said that no more members are on their way."""

    def placed(self, gang: Gang) -> None:
        if not gang.under_way and not any(task.bound for task in gang.members):
            gang.phase = Phase.BINDING

    def review_due(self) -> None:
        for gang in self._alarms.due(self._clock.now):
            self._memberships.mark(gang)
        marked = self._memberships.marked
        while marked:
            gang, _ = marked.popitem(last=False)
            try:
                self._review(gang)
                self._keep_total(gang)
                self.report(gang)
            except Exception as error:  # one gang must not stop the cluster
                self._set_aside(gang, error)
            if self._memberships.forget_if_empty(gang):
                self._alarms.cancel(gang)

    def report(self, gang: Gang) -> None:
        if self._outbox.explaining and (group := self._memberships.group_of(gang)):
            self._outbox.actions += status_of(gang, group, self._clock.now, self.scheduler_names)

    def _keep_total(self, gang: Gang) -> None:
        if (gang.spec and gang.spec.total) or gang in self._reservations.by_job:
            members = [task for task in gang.members if task.live or task.hold]
            since = min(
                (min(t.started, t.placed_at) for t in members if t.placed), default=self._clock.now
            )
            self._reservations.keep_total(gang, members, since)

    def _set_aside(self, gang: Gang, error: Exception) -> None:
        """Its pods wait until something about it changes."""
        regarding = next((task.pod for task in gang.members), None) or self._memberships.group_of(
            gang
        )
        if regarding is not None:
            message = self._outbox.defect(regarding, error)
            self._outbox.warn(regarding, "SchedulerError", message)
            pending = [task for task in gang.members if not (task.placed or task.leaving)]
            self._keep_waiting(gang, pending, Failure(message))
        self._memberships.marked.pop(gang, None)

    def _paused(self, gang: Gang) -> bool:
        if (
            gang.changed_at <= self.complete_at
            or self._clock.now >= gang.changed_at + PAUSE_SECONDS
        ):
            return True
        self._alarms.set(gang, gang.changed_at + PAUSE_SECONDS)
        return False

    def _review(self, gang: Gang) -> None:
        members = [task for task in gang.members if not task.leaving]
        real = [task for task in members if not task.placeholder]
        pending = [task for task in members if task.placed is None]
        if not real:
            self._withdraw(gang)
            if members and self._paused(gang):
                self._delete_placeholders(members)
            gang.phase, gang.since = Phase.NEW if gang.phase is Phase.NEW else Phase.WAITING, None
            return
        before = gang.spec
        try:
            spec = gang.spec = self._read(gang, members)
        except JobError as error:
            cause = UnusableGang(
                str(error), "not_yet" if isinstance(error, MissingGroup) else "never"
            )
            if gang.ref.convention.kind is None and pending and pending[0].cause != cause:
                self._outbox.warn(pending[0].pod, "GangScheduling", str(error))
            self._keep_waiting(gang, pending, cause)
            return
        if spec is None:
            self._release_members(gang, pending)
            return
        if before and before.total != spec.total:
            self._backlog.remove(gang)  # so that the same pods count as a new offer
        live = [task for task in members if task.placed is not None]
        for task in members if spec.role_of else ():
            task.role = spec.role_of.get(task.pod.name, task.role)
        for uid, ended in gang.finished.items() if spec.role_of else ():
            gang.finished[uid] = ended._replace(role=spec.role_of.get(ended.pod.name, ended.role))
        if live and live[0].placed:  # which members it can spare may have changed
            self._ledger.changes.task(live[0], live[0].placed.node, freed=False)
        if gang.phase is Phase.NEW:
            gang.phase = Phase.BINDING if _was_being_bound(members) else Phase.WAITING
            if self._finish_eviction(gang, live):
                return
        self._note_start(gang, spec, live)
        if self._timed_out(gang, spec, live):
            self._expire(gang, spec, members)
        elif not live and gang.earlier_run(spec) and not self._paused(gang):
            self._await_company(gang, pending)  # these may be the first pods of a second run
        elif not live and spec.has_topology and any(map(_is_still_running, gang.members)):
            # A crash could lose that deletion, and leave the gang running in two domains.
            self._await_company(gang, pending)
        elif spec.by_presence and pending and not gang.stands_with(live) and not self._paused(gang):
            self._await_company(gang, pending)
        elif gang.phase is Phase.POD_BY_POD or (gang.under_way and spec.placeholders):
            self._release_members(gang, pending)
        elif gang.under_way and gang.stands_with(live):
            self._grow(gang, spec, pending)
        elif gang.stands_with(live) or any(map(self._attempts.is_preparing, live)):
            self._withdraw(gang)  # its binds are under way, and other members wait for them
            for task in pending:
                task.cause = SpareMember(gang.name)
        else:
            self._gather(gang, spec, pending)

    def _read(self, gang: Gang, members: Sequence[Task]) -> JobSpec | None:
        declared_by_pods = gang.ref.convention.kind is None
        if declared_by_pods and self._memberships.settings.disable_gang_scheduling:
            return None
        if declared_by_pods and gang.spec is not None and (gang.under_way or gang.slots):
            return gang.spec  # the pod that declared it may have gone
        group, pods = self._memberships.group_of(gang), [task.pod for task in members]
        if not declared_by_pods:
            pods += [each.pod for each in gang.succeeded]
        spec = read_job(gang.ref, group, pods, self._ledger.cluster)
        spec = spec or (gang.spec if declared_by_pods else None)
        if spec is not None and gang.spec is None and not members[0].bound:
            for warning in spec.warnings:
                self._outbox.warn(members[0].pod, "GangScheduling", warning)
        return spec

    def _finish_eviction(self, gang: Gang, live: Sequence[Task]) -> bool:
        """We may have stopped half way through evicting the gang."""
        marks = (task.pod.condition("DisruptionTarget") for task in gang.members if task.leaving)
        begun = any(mark and mark.reason == "PreemptionByScheduler" for mark in marks)
        if not gang.adopted or gang.spec is None or gang.spec.disruption is not Disruption.ALL:
            return False
        whole = begun and not gang.finished and not gang.stands_with(live)
        rest = [task for task in gang.stranded(live) if whole or task.pod.condition(GOES_WHOLE)]
        self._attempts.evict(rest, f"the rest of gang {gang.name} was preempted")
        return bool(rest)

    def _note_start(self, gang: Gang, spec: JobSpec, live: Sequence[Task]) -> None:
        going = (t for t in gang.members if t.leaving and t.placed and not t.placeholder)
        if gang.phase is Phase.STARTED and not live and (gang.lost_member or any(going)):
            gang.phase, gang.since = Phase.WAITING, None  # evicted or deleted whole: it starts over
        gang.lost_member = gang.lost_member and bool(live)
        if not gang.under_way and (
            gang.stands_with(task for task in live if task.bound)
            or (gang.adopted and live and self._ran_before(gang, spec, live))
        ):
            gang.phase = Phase.STARTED

    def _ran_before(self, gang: Gang, spec: JobSpec, live: Sequence[Task]) -> bool:
        """Found below its minimum: did it lose members, or did we stop while starting it?"""
        if gang.finished:
            return True
        if gang.phase is Phase.BINDING:
            return False
        if any(STARTS_WITH in task.pod.annotations for task in live):
            return True
        if any(task.placeholder for task in gang.members):
            return False
        # Another scheduler bound it. A gang that was being started had all its members by then.
        starts = [task.pod.status.start_time for task in live]
        first = min((start.timestamp() for start in starts if start), default=self._ledger.now)
        early = [task for task in gang.members if task.placed or task.pod.created <= first]
        patience = spec.timeout if spec.placeholders else 0
        return not gang.stands_with(early) and self._clock.now - first > patience

    def _timed_out(self, gang: Gang, spec: JobSpec, live: Sequence[Task]) -> bool:
        if gang.phase is Phase.POD_BY_POD:
            return False
        # Once a gang has started, only its unused placeholders are left to expire.
        unused = any(not task.leaving for slots in gang.slots.values() for task in slots)
        if not (unused if gang.phase is Phase.STARTED else live or gang.problem):
            gang.since = None  # waiting for room never times out
            return False
        if gang.since is None:  # a restart does not renew it
            signs = (task.started for task in live if task.placeholder)
            gang.since = min([self._clock.now, *(signs if gang.adopted else ())])
        deadline = self._clock.distant(gang.since + spec.timeout)
        if self._ledger.now < deadline:
            self._alarms.set(gang, deadline)
        return self._ledger.now >= deadline

    def _expire(self, gang: Gang, spec: JobSpec, members: Sequence[Task]) -> None:
        self._withdraw(gang)
        self._delete_placeholders(members)
        self._memberships.mark(gang)
        gang.since = None
        # Without proof that its start was cut short, what runs may be days of work.
        if gang.phase is not Phase.BINDING and any(t.bound and not t.leaving for t in members):
            gang.phase = Phase.STARTED
        if gang.phase is Phase.STARTED:
            return
        cause = TimedOut(gang.name, spec.timeout)
        note = str(cause)
        real = [task for task in members if not task.leaving]
        if not spec.hard:
            gang.phase = Phase.POD_BY_POD
            self._outbox.warn(real[0].pod, "GangScheduling", f"{note}; going on pod by pod")
            return
        self._attempts.evict(real, note)
        for task in real:
            if task.placed is None and spec.placeholders:
                self._attempts.withdraw(task)
                self._ledger.set_leaving(task, True)
                task.cause = cause
                self._outbox.actions.append(FailPod(task.pod, "ResourceReservationTimeout", note))
        if (
            spec.placeholders
            and self._ledger.tree
            and (ask := real[0].ask)
            and len(ask.application.asks) == len(gang.members)
        ):
            self._ledger.tree.fail(ask.application, self._ledger.now)

    def _gather(self, gang: Gang, spec: JobSpec, pending: Sequence[Task]) -> None:
        pending = sorted(pending, key=_preferred)
        if spec.placeholders:
            pending = self._fill_slots(
                gang, Counter(gang.roster(spec, ()).to_start().roles), pending
            )
        want = gang.roster(spec, pending).to_start()
        if not (missing := want.missing):
            self._offer(gang, want)
            self._leave_out(gang, pending, want.tasks)
        elif not pending or not self._paused(gang):
            self._await_company(gang, pending)
        elif spec.placeholders:
            self._create(
                gang, spec, pending, Counter(want.roles) - Counter(t.role for t in pending)
            )
        else:
            cause = TooFewMembers(gang.name, max(spec.min_members - missing, 0), spec.min_members)
            self._keep_waiting(gang, pending, cause)

    def _await_company(self, gang: Gang, pending: Sequence[Task]) -> None:
        self._withdraw(gang)
        for task in pending:
            self._attempts.withdraw(task)  # it was on its own while the gang ran
            task.cause = Gathering(gang.name)

    def _grow(self, gang: Gang, spec: JobSpec, pending: Sequence[Task]) -> None:
        """It runs. Further pods go one by one, unless their own group must start together."""
        if not (pending and spec.root.groups and gang.rigid):
            self._release_members(gang, pending)
            return
        further, alone = gang.roster(spec, sorted(pending, key=_preferred)).to_grow()
        if further is None:
            self._release_members(gang, alone)
        else:
            self._offer(gang, further)
            self._wake_each(alone)
        self._leave_out(gang, pending, [*alone, *(further.tasks if further else ())])

    def _leave_out(self, gang: Gang, pending: Sequence[Task], chosen: Sequence[Task]) -> None:
        if len(chosen) < len(pending):
            wanted = set(chosen)
            for task in (task for task in pending if task not in wanted):
                self._attempts.withdraw(task)
                self._ledger.set_hopeless([task], True)
                task.cause = Gathering(gang.name) if gang.under_way else SpareMember(gang.name)

    def _fill_slots(self, gang: Gang, roles: Counter[str], pending: Sequence[Task]) -> list[Task]:
        """One pod for each open slot. Real members come first, and displace placeholders."""
        open_slots, chosen = roles.copy(), []
        for task in pending:
            if open_slots[task.role]:
                open_slots[task.role] -= 1
                chosen.append(task)
            elif task.placeholder:
                self._attempts.delete(task)
        self._leave_out(gang, [task for task in pending if not task.leaving], chosen)
        return chosen

    def _create(
        self, gang: Gang, spec: JobSpec, pending: Sequence[Task], missing: Counter[str]
    ) -> None:
        real = [task for task in gang.members if not task.leaving and not task.placeholder]
        originator, tree = min(real, key=lambda task: task.pod.created), self._ledger.tree
        ask = originator.ask
        if tree and ask and (blocked := tree.exceeds_max(ask.application, spec.total)):
            self._keep_waiting(gang, pending, OverQuota(blocked))
        else:
            self._alarms.set(gang, self.placeholders.create(gang, originator, missing))
            if gang.problem:
                self._keep_waiting(gang, pending, UnusableGang(gang.problem))
            else:
                self._withdraw(gang)

    def _offer(self, gang: Gang, want: Want) -> None:
        if want == gang.want and gang.stage is not None:
            return
        wanted = set(want.tasks)
        for task in gang.want.tasks:
            if task.hold and task not in wanted:
                self._holds.drop(task)
        self._backlog.remove(gang)
        for task in want.tasks:
            self._backlog.remove(task)
        gang.wanted, gang.problem = want, ""
        gang.order = gang.order or min(task.order for task in want.tasks)
        self._ledger.set_hopeless(want.tasks, False)
        # A bind fails for one member, whose backoff the gang must not cut short.
        due = max((task.retry_at for task in want.tasks if task.errors), default=0.0)
        if due > self._ledger.now:
            gang.retry_at = max(gang.retry_at, due)
            self._backlog.back_off(gang)
        else:
            self._backlog.wake(gang)

    def _withdraw(self, gang: Gang) -> None:
        if self._attempts.is_preparing_gang(gang):
            return  # if Permit refuses, the same members must not look like a new offer
        self._attempts.withdraw(gang)
        gang.wanted = NOTHING

    def _keep_waiting(self, gang: Gang, pending: Sequence[Task], cause: Cause) -> None:
        self._withdraw(gang)
        for task in pending:
            self._attempts.withdraw(task)
        self._ledger.set_hopeless(pending, True)
        self._outbox.tell(pending, cause)

    def _release_members(self, gang: Gang, pending: Sequence[Task]) -> None:
        """The gang has started, or is none: its pending pods are scheduled one by one."""
        self._withdraw(gang)
        still_a_gang = gang.spec and gang.phase is not Phase.POD_BY_POD
        self._delete_placeholders(pending if still_a_gang else list(gang.members))
        self._backlog.notify(gang)
        self._wake_each(pending)

    def _wake_each(self, pending: Sequence[Task]) -> None:
        for task in pending:
            if task.stage is None and not task.leaving:
                self._ledger.set_hopeless([task], False)
                self._backlog.wake(task)

    def _delete_placeholders(self, members: Sequence[Task]) -> None:
        for task in members:
            if task.placeholder:
                self._attempts.delete(task)


def _is_still_running(member: Task) -> bool:
    return member.placed is not None and not member.pod.terminating


def _was_being_bound(members: Sequence[Task]) -> bool:
    """Whether a member is still pending that was planned together with one that is bound."""
    pending = {task.pod.uid: task for task in members if task.placed is None}
    bound = (task.pod.annotations.get(STARTS_WITH) for task in members if task.bound)
    return any(uid in pending for uid in bound if uid)


def _preferred(task: Task) -> tuple[bool, int, float]:
    return task.placeholder, -task.written.priority, task.pod.created
