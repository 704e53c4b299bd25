"""The life of a gang: gathering its members, starting it, and giving up on it.

Events only mark a gang for review. A review looks at the members as they are now and does
whatever is due, so a restart needs no recovery code of its own.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import count

from moorage.engine.actions import FailPod, SetStatus
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.ledger import Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.placeholders import Placeholders
from moorage.engine.roster import Roster
from moorage.engine.search import stands
from moorage.engine.tasks import Gang, Task, Waiting, Want
from moorage.objects.podgroup import PodGroup
from moorage.queues import (
    GangCounts,
    GangError,
    GangSpec,
    is_placeholder,
    pod_group_status,
    read_pod_group,
    read_task_groups,
)
from moorage.queues.gangs import STARTS_WITH

# Members usually arrive in a burst. After this long without one, the rest are taken to be missing.
PAUSE_SECONDS = 2.0
_DEFAULT_TIMEOUT_SECONDS = 900.0
_VOLCANO = "volcano"


class Gangs:
    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        outbox: Outbox,
        attempts: Attempts,
        placeholders: Placeholders,
        roster: Roster,
        timeouts: bool,
    ) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._outbox = outbox
        self._attempts = attempts
        self._placeholders = placeholders
        self._roster = roster
        self._timeouts = timeouts
        self.scheduler_names: tuple[str, ...] = ()
        self._alarms: list[tuple[float, int, Gang]] = []
        self._serials = count()

    def next_time(self) -> float | None:
        alarms = self._alarms
        while alarms and alarms[0][0] != alarms[0][2].review_at:
            heapq.heappop(alarms)
        return alarms[0][0] if alarms else None

    def review_due(self) -> None:
        while (due := self.next_time()) is not None and due <= self._ledger.now:
            gang = heapq.heappop(self._alarms)[2]
            gang.review_at = None
            self._roster.mark(gang)
        marked = self._roster.marked
        while marked:
            gang, _ = marked.popitem(last=False)
            try:
                self._review(gang)
                self._publish(gang)
            except Exception as error:  # one gang must not stop the cluster
                self._set_aside(gang, error)
            self._roster.forget_if_empty(gang)

    def _set_aside(self, gang: Gang, error: Exception) -> None:
        """Its pods wait until something about it changes."""
        regarding = next((task.pod for task in gang.members), None) or self._group(gang)
        if regarding is not None:
            message = self._outbox.defect(regarding, error)
            self._outbox.warn(regarding, "SchedulerError", message)
            pending = [task for task in gang.members if not (task.placed or task.leaving)]
            self._hold_back(gang, pending, Waiting("error", message))
        self._roster.marked.pop(gang, None)

    def _again_at(self, gang: Gang, time: float) -> None:
        if gang.review_at is None or time < gang.review_at:
            gang.review_at = time
            heapq.heappush(self._alarms, (time, next(self._serials), gang))

    def _paused(self, gang: Gang) -> bool:
        # In a plan, every pod that will ever come is there already.
        if not self._timeouts or self._ledger.now >= gang.changed_at + PAUSE_SECONDS:
            return True
        self._again_at(gang, gang.changed_at + PAUSE_SECONDS)
        return False

    def _review(self, gang: Gang) -> None:
        members = [task for task in gang.members if not task.leaving]
        real = [task for task in members if not is_placeholder(task.pod)]
        pending = [task for task in members if task.placed is None]
        if not real:
            self._stand_down(gang)
            if members and self._paused(gang):
                self._delete_placeholders(members)
            gang.started, gang.loose, gang.since = False, False, None
            return
        try:
            spec = gang.spec = self._read(gang, members)
        except GangError as error:
            self._hold_back(gang, pending, Waiting("gang", str(error)))
            return
        if spec is None:
            self._let_go(gang, pending)
            return
        live = [task for task in members if task.placed is not None]
        if not gang.reviewed:
            gang.reviewed = True
            gang.half_bound = gang.half_bound or _was_being_bound(members)
            if self._finish_eviction(gang, live):
                return
        self._note_start(gang, spec, live)
        if self._timed_out(gang, spec, live):
            self._expire(gang, spec, members)
        elif gang.loose or (gang.started and (spec.task_groups or not _short(spec, live)[0])):
            self._let_go(gang, pending)
        elif not _short(spec, live)[0] or any(map(self._attempts.is_preparing, live)):
            self._stand_down(gang)  # its binds are under way, and other members wait for them
            for task in pending:
                task.waiting = Waiting("gang", f"waiting for gang {gang.name} to start")
        else:
            self._gather(gang, spec, live, pending)

    def _group(self, gang: Gang) -> PodGroup | None:
        namespace, _, name = gang.ref.object_key.partition("/")
        return self._ledger.cluster.get(gang.ref.kind, name, namespace) if gang.ref.kind else None

    def _read(self, gang: Gang, members: Sequence[Task]) -> GangSpec | None:
        if gang.ref.kind is None:
            tree = self._ledger.tree
            if tree and tree.config.service.disable_gang_scheduling:
                return None
            return gang.spec or self._declared(gang, members)
        if (group := self._group(gang)) is None:
            raise GangError(f"waiting for {gang.ref.kind.KIND} {gang.ref.object_key} to exist")
        spec = read_pod_group(group, gang.ref)
        spec = spec and spec.with_topology_of(members[0].pod)
        if spec and spec.unsupported:
            raise GangError(spec.unsupported)
        return spec

    def _declared(self, gang: Gang, members: Sequence[Task]) -> GangSpec | None:
        """The oldest usable declaration stands. If there are only bad ones, the gang waits."""
        problem = None
        for task in sorted(members, key=lambda task: task.pod.created):
            try:
                spec = read_task_groups(task.pod)
            except GangError as error:
                if task.waiting is None and not task.bound:
                    self._outbox.warn(task.pod, "GangScheduling", str(error))
                problem = problem or error
                continue
            if spec is not None:
                for warning in spec.warnings if not task.bound else ():
                    self._outbox.warn(task.pod, "GangScheduling", warning)
                return spec
        if problem is not None:
            raise problem
        return None

    def _finish_eviction(self, gang: Gang, live: Sequence[Task]) -> bool:
        """We may have stopped half way through evicting the gang."""
        marks = (task.pod.condition("DisruptionTarget") for task in gang.members if task.leaving)
        begun = any(mark and mark.reason == "PreemptionByScheduler" for mark in marks)
        if not (gang.adopted and live and begun) or gang.finished or stands(gang, live):
            return False
        for task in live:
            self._attempts.evict(task, f"the rest of gang {gang.name} was preempted")
        return True

    def _note_start(self, gang: Gang, spec: GangSpec, live: Sequence[Task]) -> None:
        going = (t for t in gang.members if t.leaving and t.placed and not is_placeholder(t.pod))
        if gang.started and not live and (gang.broken or any(going)):
            gang.started, gang.since = False, None  # evicted or deleted whole: it starts over
        if not live:
            gang.broken = False
        gang.started = (
            gang.started
            or not _short(spec, [task for task in live if task.bound])[0]
            or bool(gang.adopted and live and self._ran_before(gang, spec, live))
        )
        gang.half_bound = gang.half_bound and not gang.started

    def _ran_before(self, gang: Gang, spec: GangSpec, live: Sequence[Task]) -> bool:
        """Found below its minimum: did it lose members, or did we stop while starting it?"""
        if gang.finished:
            return True
        if gang.half_bound:
            return False
        if any(STARTS_WITH in task.pod.annotations for task in live):
            return True
        if any(is_placeholder(task.pod) for task in gang.members):
            return False
        # Another scheduler bound it. A gang that was being started had all its members by then.
        starts = [task.pod.status.start_time for task in live]
        first = min((start.timestamp() for start in starts if start), default=self._ledger.now)
        early = [task for task in gang.members if task.placed or task.pod.created <= first]
        return bool(_short(spec, early)[0]) and self._ledger.now - first > (spec.timeout or 0)

    def _timed_out(self, gang: Gang, spec: GangSpec, live: Sequence[Task]) -> bool:
        if not self._timeouts or gang.loose:
            return False
        # Once a gang has started, only its unused placeholders are left to expire.
        unused = any(not task.leaving for slots in gang.slots.values() for task in slots)
        running = unused if gang.started else bool(spec.task_groups or live)
        if running and live and gang.since is None:
            self._placeholders.start_timeout(gang)
        if not running or gang.since is None:
            gang.since = gang.since if spec.task_groups else None
            return False
        deadline = gang.since + (spec.timeout or _DEFAULT_TIMEOUT_SECONDS)
        if self._ledger.now < deadline:
            self._again_at(gang, deadline)
        return self._ledger.now >= deadline

    def _expire(self, gang: Gang, spec: GangSpec, members: Sequence[Task]) -> None:
        self._stand_down(gang)
        self._delete_placeholders(members)
        self._roster.mark(gang)
        gang.since = None
        # Without proof that its start was cut short, what runs may be days of work.
        if not gang.half_bound and any(t.bound and not t.leaving for t in members):
            gang.started = True
        if gang.started:
            return
        seconds = spec.timeout or _DEFAULT_TIMEOUT_SECONDS
        note = f"gang {gang.name} was not complete within {seconds:g} s"
        real = [task for task in members if not task.leaving]
        if not spec.hard:
            gang.loose = True
            self._outbox.warn(real[0].pod, "GangScheduling", f"{note}; going on pod by pod")
            return
        for task in real:
            self._attempts.evict(task, note)
        for task in real:
            if task.placed is None and spec.task_groups:
                self._attempts.withdraw(task)
                self._ledger.set_leaving(task, True)
                task.waiting = Waiting("rejected", note)
                self._outbox.actions.append(FailPod(task.pod, "ResourceReservationTimeout", note))
        if (
            spec.task_groups
            and self._ledger.tree
            and (ask := real[0].ask)
            and len(ask.application.asks) == len(gang.members)
        ):
            self._ledger.tree.fail(ask.application, self._ledger.now)

    def _gather(
        self, gang: Gang, spec: GangSpec, live: Sequence[Task], pending: Sequence[Task]
    ) -> None:
        need, roles = _short(spec, live)
        pending = sorted(
            pending, key=lambda t: (is_placeholder(t.pod), -t.pod.priority, t.pod.created)
        )
        if spec.task_groups:
            pending = self._fill_slots(gang, roles, pending)
        missing, missing_roles = _short(spec, [*live, *pending])
        succeeded = sum(phase == "Succeeded" for phase in gang.finished.values())
        if not missing:
            self._offer(gang, Want(pending, need, roles))
        elif not pending or not self._paused(gang):
            self._stand_down(gang)
            for task in pending:
                self._backlog.remove(task)  # it was on its own while the gang ran
                task.waiting = Waiting("gang", f"waiting for the rest of gang {gang.name}")
        elif missing <= succeeded:
            self._offer(gang, Want(pending, len(pending)))  # the others have done their part
        elif spec.task_groups:
            self._create(gang, spec, pending, missing_roles)
        else:
            have = spec.min_members - missing
            message = f"gang {gang.name} has {have} of the {spec.min_members} pods that it needs"
            self._hold_back(gang, pending, Waiting("gang", message))

    def _fill_slots(self, gang: Gang, roles: Counter[str], pending: Sequence[Task]) -> list[Task]:
        """One pod for each open slot. Real members come first, and displace placeholders."""
        open_slots, chosen = roles.copy(), []
        for task in pending:
            if open_slots[task.role]:
                open_slots[task.role] -= 1
                chosen.append(task)
            elif is_placeholder(task.pod):
                self._attempts.delete(task)
            else:
                self._attempts.withdraw(task)
                self._set_hopeless([task], True)
                task.waiting = Waiting("gang", f"waiting for gang {gang.name} to start")
        return chosen

    def _create(
        self, gang: Gang, spec: GangSpec, pending: Sequence[Task], missing: Counter[str]
    ) -> None:
        real = [task for task in gang.members if not task.leaving and not is_placeholder(task.pod)]
        originator, tree = min(real, key=lambda task: task.pod.created), self._ledger.tree
        ask = originator.ask
        if tree and ask and (blocked := tree.exceeds_max(ask.application, spec.total)):
            self._hold_back(gang, pending, Waiting("quota", blocked.message, blocked))
        else:
            self._again_at(gang, self._placeholders.create(gang, originator, missing))
            if gang.problem:
                self._hold_back(gang, pending, Waiting("gang", gang.problem))
            else:
                self._stand_down(gang)

    def _offer(self, gang: Gang, want: Want) -> None:
        if want == gang.want and gang.stage is not None:
            return
        wanted = set(want.tasks)
        for task in gang.want.tasks:
            if task.hold and task not in wanted:
                self._attempts.drop_holds(task)
        self._backlog.remove(gang)
        for task in want.tasks:
            self._backlog.remove(task)
        gang.want, gang.problem = want, ""
        gang.order = gang.order or min(task.order for task in want.tasks)
        self._set_hopeless(want.tasks, False)
        # A bind fails for one member, whose backoff the gang must not cut short.
        due = max((task.retry_at for task in want.tasks if task.errors), default=0.0)
        if due > self._ledger.now:
            gang.retry_at = max(gang.retry_at, due)
            self._backlog.back_off(gang)
        else:
            self._backlog.wake(gang)

    def _stand_down(self, gang: Gang) -> None:
        if self._attempts.is_preparing_gang(gang):
            return  # if Permit refuses, the same members must not look like a new offer
        self._attempts.withdraw(gang)
        gang.want = Want((), 0)

    def _hold_back(self, gang: Gang, pending: Sequence[Task], waiting: Waiting) -> None:
        self._stand_down(gang)
        for task in pending:
            self._attempts.withdraw(task)
        self._set_hopeless(pending, True)
        self._outbox.tell(pending, waiting)

    def _let_go(self, gang: Gang, pending: Sequence[Task]) -> None:
        """The gang has started, or is none: its pending pods are scheduled one by one."""
        self._stand_down(gang)
        self._delete_placeholders(pending if gang.spec and not gang.loose else list(gang.members))
        self._backlog.notify(gang)
        for task in pending:
            if task.stage is None and not task.leaving:
                self._set_hopeless([task], False)
                self._backlog.wake(task)

    def _set_hopeless(self, tasks: Sequence[Task], hopeless: bool) -> None:
        if self._ledger.tree is not None:
            self._ledger.tree.set_hopeless([task.ask for task in tasks if task.ask], hopeless)

    def _delete_placeholders(self, members: Sequence[Task]) -> None:
        for task in members:
            if is_placeholder(task.pod):
                self._attempts.delete(task)

    def _publish(self, gang: Gang) -> None:
        group = self._group(gang)
        if group is None or gang.foreign:
            return
        states = Counter(
            "pending"
            if not task.bound
            else "running"
            if task.pod.status.phase == "Running"
            else "bound"
            for task in gang.members
        )
        states.update(phase.lower() for phase in gang.finished.values())
        waiting = next((task.waiting for task in gang.pending if task.waiting), None)
        message = waiting.message if waiting and waiting.kind == "nodes" else ""
        status = pod_group_status(group, GangCounts(**states), self._ledger.now, message)
        sent: Hashable = group.metadata.resource_version, tuple(states.items()), message
        if status is not None and sent != gang.status:
            gang.status = sent
            # Only its owner can tell whose a group is before its pods exist.
            names = (
                () if gang.had_pods or _VOLCANO in self.scheduler_names else self.scheduler_names
            )
            self._outbox.actions.append(SetStatus(group, status, if_owner_names=names))


def _was_being_bound(members: Sequence[Task]) -> bool:
    """Whether a member is still pending that was planned together with one that is bound."""
    pending = {task.pod.uid: task for task in members if task.placed is None}
    bound = (task.pod.annotations.get(STARTS_WITH) for task in members if task.bound)
    return any(uid in pending for uid in bound if uid)


def _short(spec: GangSpec, members: Sequence[Task]) -> tuple[int, Counter[str]]:
    """How many more members the gang needs than these, and how many of those in each role."""
    have = Counter(task.role for task in members)
    roles = Counter(spec.roles) - have
    return max(roles.total(), spec.min_members - len(members)), roles
