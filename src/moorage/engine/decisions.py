"""Deciding one unit: place it, make room for it, or say why it waits."""

import math
from collections.abc import Hashable, Sequence

from moorage.cluster.nodes import Nodes
from moorage.cluster.placed import Placed
from moorage.engine import standing, topics
from moorage.engine.actions import FailPod, SetStatus
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.consultations import Consultations, Deferred
from moorage.engine.diagnosis import Diagnosis
from moorage.engine.failures import Failures
from moorage.engine.ledger import FIRM, Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.placeholders import Placeholders
from moorage.engine.planner import Plan, Planner
from moorage.engine.preemption import Clearance, Preemption
from moorage.engine.rules import ByClaim, ByPriority, ByWaiting, ForDaemonSet, Rules
from moorage.engine.search import Candidate
from moorage.engine.tasks import Gang, Hold, Task, Unit, Waiting, Want
from moorage.framework.plugin import describe
from moorage.framework.pod_plugin import Amend, Preempt
from moorage.framework.step import PluginError
from moorage.objects.quantity import format_amount
from moorage.queues import Blocked, Queue, conflicts_in, guarantor

# A gang that is younger holds no nodes idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
_RECLAIM_AGAIN_SECONDS = 15.0
_DAEMON_SET_RANK = 2.0**32


class Retry:
    """When to try a failed unit again."""

    def __init__(self, topics: set[Hashable], at: float = math.inf) -> None:
        self.topics = topics
        self.at = at


class Decisions:
    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        outbox: Outbox,
        planner: Planner,
        preemption: Preemption,
        attempts: Attempts,
        failures: Failures,
        placeholders: Placeholders,
        consultations: Consultations,
    ) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._outbox = outbox
        self._planner = planner
        self._preemption = preemption
        self._attempts = attempts
        self._failures = failures
        self._placeholders = placeholders
        self._consultations = consultations

    def decide(self, unit: Unit) -> None:
        try:
            if self._backlog.settings.extenders:
                self._decide_in_turn(unit)
            else:
                self._decide(unit)
        except Exception as error:  # one pod, or one plugin, must not stop the cluster
            message = str(error)
            if not isinstance(error, PluginError):
                message = f"internal error: {describe(error)}"
                self._outbox.defects.append(error)
            self._attempts.drop_holds(unit)
            self._attempts.errored(unit, unit.pending, message)

    def _decide_in_turn(self, unit: Unit) -> None:
        attempts = [(task, task.attempts) for task in unit.pending]
        try:
            with self._consultations.about(unit):
                self._decide(unit)
        except Deferred:
            for task, before in attempts:  # it is all one attempt
                task.attempts = before

    def _decide(self, unit: Unit) -> None:
        if isinstance(unit, Task):
            unit.attempts += 1
            if unit.verdict is not None:
                self._refuse(unit, unit.verdict)
                return
            if unit.attempts == 1 and unit.ask is not None:
                for conflict in conflicts_in(unit.pod):
                    self._outbox.warn(unit.pod, "Scheduling", conflict)
            self._see_as(unit)
            if unit.gang is None and unit.hold is None:
                self._decide_pod(unit)
            elif unit.hold is not None or not self._placeholders.swap(unit):
                self._decide_group(unit, Want((unit,)))
        else:
            assert isinstance(unit, Gang)
            for task in unit.pending:
                task.attempts += 1
            self._see_as(min(unit.pending, key=lambda task: task.pod.priority))
            self._decide_group(unit, unit.want)

    def _see_as(self, task: Task) -> None:
        pinned = task.ask is not None and task.ask.pinned
        self._ledger.see_as(_DAEMON_SET_RANK if pinned else task.pod.spec.priority or 0)

    def _refuse(self, task: Task, verdict: Waiting) -> None:
        if verdict.kind == "rejected":
            self._outbox.actions.append(FailPod(task.pod, "ApplicationRejected", verdict.message))
        self._outbox.tell([task], verdict)

    def _decide_pod(self, task: Task) -> None:
        """The common case, which needs no trial."""
        if task.ask is not None and (blocked := self._preemption.blocked((task,))):
            self._over_quota(task, Want((task,)), blocked)
            return
        if self._consultations.turn:
            self._consultations.before_placing(Want((task,)), {})
        row = self._planner.pipeline(task).choose(task.pod)
        if row is not None:
            self._planner.put(task, row)
            self._attempts.start(task, (task,))
        elif not self._backfill(task):
            self._no_room(task, Want((task,)), Plan(stuck=task))

    def _decide_group(self, unit: Unit, want: Want) -> None:
        ledger = self._ledger
        held = {task: task.hold.placed.node for task in want.tasks if task.hold}
        paid = all(task.hold and task.hold.inherited for task in want.tasks)
        plan = Plan()
        if isinstance(unit, Gang) and self._waits_for_declared_total(unit):
            return
        passed = [
            task.gang
            for node in dict.fromkeys(task.nominated for task in want.tasks)
            for task, hold in ledger.holders_on(node)
            if hold.reservation
        ]
        with ledger.undo.trial() as trial:
            self._set_aside(want)
            blocked = None if paid else self._preemption.blocked(_cheapest(want))
            if blocked is None:
                if self._consultations.turn:
                    self._consultations.before_placing(want, held)
                plan = self._planner.plan(want, held)
                blocked = None if paid else self._preemption.blocked(plan.placed)
            if blocked is None and plan.stuck is None:
                trial.keep()
        if blocked is None and isinstance(unit, Gang) and unit.since is None:
            self._placeholders.start_timeout(unit)
        if trial.kept:
            ledger.set_awaited(unit, ())
            for task in held.keys() - plan.placed:
                ledger.settle(task, False)
            if any(not task.placed or task.placed.node != node for task, node in held.items()):
                self._backlog.notify(topics.POD_LEFT)
            self._attempts.start(unit, plan.placed)
            for gang in dict.fromkeys(passed):  # to reserve afresh before its room is taken
                if gang and gang is not unit and gang.stage is not None:
                    self._backlog.activate(gang)
        elif self._victims_remain(unit, want, blocked is not None):
            self._wait_for_victims(unit)
        elif blocked is not None:
            self._over_quota(unit, want, blocked)
        else:
            self._no_room(unit, want, plan)

    def _waits_for_declared_total(self, gang: Gang) -> bool:
        """A PodGroup's `minResources` may cover pods to come, such as a driver's executors."""
        spec = gang.spec
        if spec is None or not spec.total or spec.task_groups or gang.urgent:
            return False
        for name, total in spec.total.items():
            own = sum(task.pod.requests.get(name, 0) for task in gang.pending)
            if name == "pods" or total <= own:
                continue
            with self._ledger.undo.trial():
                self._set_aside(gang.want)
                free = Nodes(self._ledger.cluster).free(name).clip(0).sum(dtype=float)
            if total > free:
                amount = f"{format_amount(name, total)} {name}"
                message = f"gang {gang.name} waits until its minResources of {amount} is free"
                self._attempts.drop_holds(gang)
                if self._ledger.tree is not None:
                    self._ledger.tree.set_hopeless([t.ask for t in gang.pending if t.ask], True)
                self._outbox.tell(gang.pending, Waiting("gang", message))
                self._backlog.failed(gang)
                self._backlog.park(gang, (topics.POD_LEFT, topics.NODE_ADDED, "allocatable"))
                return True
        return False

    def _set_aside(self, want: Want) -> None:
        """In a trial: a unit's own holds are not in its way.

        Nor is a reservation on a node cleared for it, which only claims room that comes later.
        """
        ledger = self._ledger
        for node in dict.fromkeys(task.nominated for task in want.tasks):
            for holder, hold in ledger.holders_on(node):
                if hold.reservation:
                    ledger.set_hold(holder, None)
        for task in want.tasks:
            if task.hold is not None:
                ledger.set_hold(task, None)
                ledger.charge(task, False)

    def _victims_remain(self, unit: Unit, want: Want, over_quota: bool) -> bool:
        ledger = self._ledger
        nodes = {task.nominated for task in want.tasks} - {""}
        if not nodes or not nodes <= ledger.cluster.table.rows.keys():
            return False
        coming = [task for task in unit.awaited or () if task in ledger.departing]
        # Our own have gone, but until other preemptors' have too, both are counted.
        if not coming and over_quota:
            coming = [task for task in ledger.departing if task.ask and task.ask.charged]
        elif not coming:
            coming = [
                task for node in nodes for task in ledger.on(node) if task in ledger.departing
            ]
        ledger.set_awaited(unit, coming)
        return bool(coming)

    def _wait_for_victims(self, unit: Unit) -> None:
        departing = self._ledger.departing
        stuck_at = min((departing[task] for task in unit.awaited or ()), default=self._ledger.now)
        self._backlog.failed(unit)
        self._backlog.park(
            unit, (topics.POD_LEFT, topics.NODE_ADDED, topics.NODE_REMOVED), stuck_at
        )

    def _over_quota(self, unit: Unit, want: Want, blocked: Blocked) -> None:
        waiting, retry = Waiting("quota", blocked.message, blocked), Retry(set())
        self._consultations.before_making_room(want)
        if (
            blocked.kind == "queue"
            and not blocked.never
            and self._preempt(unit, want, retry, waiting)
        ):
            return
        self._attempts.drop_holds(unit)
        self._outbox.tell(want.tasks, waiting)
        if retry.topics and self._backlog.sweeps:
            retry.at = min(retry.at, self._ledger.now + _RECLAIM_AGAIN_SECONDS)
        self._backlog.over_quota(unit, blocked, retry.at)

    def _no_room(self, unit: Unit, want: Want, plan: Plan) -> None:
        task = plan.stuck
        assert task is not None
        if self._consultations.turn:
            with self._ledger.undo.trial():
                self._set_aside(want)
                self._consultations.after_failing(want)
        diagnosis = plan.diagnosis or self._diagnose(task, want)
        self._consultations.before_making_room(want)
        notes, preempt = self._failures.post_filter(task, diagnosis)
        retry = Retry(topics.of_diagnosis(diagnosis))
        message = diagnosis.message()
        if task.gang and (spec := task.gang.spec):
            retry.topics |= {topics.POD_LEFT, "labels"}
            if spec.required_topology and len(diagnosis.feasible):
                message = f"no one {spec.required_topology} has room"
        if isinstance(unit, Gang):
            pods = f"{want.count} pods at once" if want.count > 1 else "1 pod"
            message = f"gang {unit.name} needs {pods}: {message}"
        plugins = tuple(step.name for step in diagnosis.steps)
        waiting = Waiting("nodes", message, None, plugins)
        self._outbox.count("unschedulable", want.tasks)
        if isinstance(preempt, Amend):
            self._outbox.actions.append(SetStatus(preempt.target, preempt.status, guarded=True))
        if (tree := self._ledger.tree) is not None:
            if self._preempt(unit, want, retry, waiting):
                return
            if isinstance(unit, Task) and unit.ask is not None:
                tree.set_hopeless([unit.ask], not diagnosis.evictable().any())
        elif isinstance(preempt, Preempt):
            below = preempt.below_priority
            if isinstance(unit, Gang):
                below = min(below, *(each.pod.priority for each in want.tasks))
            failure = self._outrank(unit, want, ByPriority(below), diagnosis, waiting)
            if failure is None:
                return
            notes += [f"preemption: {failure}"] if failure else []
        if not (isinstance(unit, Gang) and self._reserve(unit, retry)):
            self._attempts.drop_holds(unit)
        if task.gang is None:
            waiting = waiting._replace(message=diagnosis.message(notes))
        self._outbox.tell(want.tasks, waiting)
        self._backlog.failed(unit)
        self._backlog.park(unit, retry.topics, retry.at)

    def _diagnose(self, task: Task, want: Want) -> Diagnosis:
        with self._ledger.undo.trial():
            self._set_aside(want)
            return self._failures.diagnose(task)

    def _outrank(
        self, unit: Unit, want: Want, rules: Rules, diagnosis: Diagnosis, waiting: Waiting
    ) -> str | None:
        """kube-scheduler's preemption. Returns None if it worked, else what to say of it."""
        if any(task.pod.spec.preemption_policy == "Never" for task in want.tasks):
            return ""
        self._outbox.preemption_attempts += 1
        first: Candidate | str | None = None
        with self._ledger.undo.trial():
            self._set_aside(want)
            if isinstance(unit, Task) and unit.gang is None:
                first = self._preemption.for_pod(unit, rules, diagnosis)
            if isinstance(first, str):
                return first
            clearance = self._preemption.plan(want, rules, first)
        if clearance is None:
            return ""
        self._clear(unit, clearance, rules, waiting)
        return None

    def _preempt(self, unit: Unit, want: Want, retry: Retry, waiting: Waiting) -> bool:
        """The queues' kinds of preemption. If none works, `retry` learns when one might."""
        ledger = self._ledger
        with ledger.undo.trial():
            self._set_aside(want)
            clearance = None
            rules: Rules = ByWaiting(ledger.now)
            if self._pass_borrowers(want):
                clearance = self._preemption.without_victims(want)
            for rules in () if clearance else self._entitlements(want, retry):
                self._outbox.preemption_attempts += 1
                if clearance := self._preemption.plan(want, rules):
                    break
                # A plan does not skip hours ahead, by when the pod might have ended by itself.
                if isinstance(rules, ByClaim) and self._backlog.sweeps:
                    retry.at = min(retry.at, rules.claim.next_eligible(ledger.now) or math.inf)
        if clearance:
            self._clear(unit, clearance, rules, waiting)
        return clearance is not None

    def _pass_borrowers(self, want: Want) -> bool:
        """In a trial: pods within a guarantee pass the reservations of gangs beyond one."""
        queue = _guarantor(_cheapest(want))
        reserving = [t for t, hold in self._ledger.holders() if hold.reservation] if queue else []
        borrowers = {
            gang
            for gang in {task.gang for task in reserving}
            if gang
            and gang.pending
            and (ask := gang.pending[0].ask)
            and queue not in ask.application.queue.lineage
            and not _guarantor(_cheapest(gang.want))
        }
        for task in reserving:
            if task.gang in borrowers:
                self._ledger.set_hold(task, None)
        return bool(borrowers)

    def _entitlements(self, want: Want, retry: Retry) -> Sequence[Rules]:
        tree, now = self._ledger.tree, self._ledger.now
        asks = [task.ask for task in _cheapest(want) if task.ask]
        if tree is None or not asks:
            return []
        if asks[0].pinned and asks[0].may_preempt:
            return [ForDaemonSet(asks[0].priority, now)]
        due = []
        for claim in filter(None, (tree.reclaim(asks), tree.outrank(asks))):
            if claim.due > now:
                retry.at = min(retry.at, claim.due)
            else:
                due.append(ByClaim(claim, now))
                retry.topics.add(topics.POD_ARRIVED)  # it may take a queue past its guarantee
        return due

    def _clear(self, unit: Unit, clearance: Clearance, rules: Rules, waiting: Waiting) -> None:
        """Evict the victims, and keep their room for the unit."""
        ledger = self._ledger
        self._consultations.before_evicting(clearance, rules)
        self._attempts.drop_holds(unit)
        by_node = {placed.node: task for task, placed in clearance.places.items()}
        lead = next(iter(clearance.places))
        for victim in clearance.victims:
            if victim.placed is not None:
                self._preemption.budgets.spend(victim.pod)
                self._attempts.evict(victim, rules.reason, by_node.get(victim.placed.node, lead))
        for task, placed in clearance.places.items():
            # Under queues, a borrower of higher priority would only take the room back.
            rank = task.pod.priority if ledger.tree is None else FIRM
            ledger.set_hold(task, Hold(Placed(placed.pod, placed.node, True), rank, False))
            ledger.settle(task, True)
        awaited = clearance.victims + clearance.departing
        ledger.set_awaited(unit, (task for task in awaited if task in ledger.departing))
        self._outbox.tell(unit.pending, waiting)
        self._wait_for_victims(unit)

    def _reserve(self, gang: Gang, retry: Retry) -> bool:
        """Keep nodes for a gang as they empty, so that smaller pods cannot starve it."""
        ledger, want = self._ledger, gang.want
        due = min(task.pod.created or task.seen_at for task in want.tasks) + RESERVE_AFTER_SECONDS
        retry.topics |= {topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"}
        reserved = [task for task in want.tasks if task.hold and task.hold.reservation]
        if len(reserved) == want.count and gang.awaited and gang.reserved_at == ledger.node_version:
            return True  # moving a reservation would throw away the wait so far
        with ledger.undo.trial():
            self._set_aside(want)
            clearance = self._preemption.plan(want, ByWaiting(ledger.now))
        if ledger.tree is not None:
            ledger.tree.set_hopeless([t.ask for t in want.tasks if t.ask], clearance is None)
        if clearance is None:
            return False
        if due > ledger.now:
            retry.at = min(retry.at, due)
            return False
        self._attempts.drop_holds(gang)
        ends = [standing.ends(task, ledger.now) for task in clearance.victims]
        until = max((end for end in ends if end < standing.NEVER), default=0.0)
        for task, placed in clearance.places.items():
            hold = Hold(Placed(placed.pod, placed.node, True), task.pod.priority, True, until)
            ledger.set_hold(task, hold)
        ledger.set_awaited(gang, clearance.victims + clearance.departing)
        gang.reserved_at = ledger.node_version
        return True

    def _backfill(self, task: Task) -> bool:
        """Place a pod in reserved room if it is sure to be gone before that room is needed."""
        ledger = self._ledger
        if task.pod.spec.active_deadline_seconds is None:
            return False
        end = standing.ends(task, ledger.now)
        later = [each for each, hold in ledger.holders() if hold.reservation and end <= hold.until]
        if not later:
            return False
        with ledger.undo.trial():
            for each in later:
                ledger.set_hold(each, None)
            row = self._planner.pipeline(task).choose(task.pod)
            if row is None:
                return False
            self._planner.put(task, row)
            placed = task.placed
        assert placed is not None
        ledger.place(task, placed.node, placed.pod)
        self._attempts.start(task, (task,))
        return True


def _guarantor(tasks: Sequence[Task]) -> Queue | None:
    asks = [task.ask for task in tasks if task.ask]
    return guarantor(asks) if asks else None


def _cheapest(want: Want) -> Sequence[Task]:
    """Enough of the pods to meet the minimum, for asking the quota before planning."""
    if len(want.tasks) == want.count:
        return want.tasks
    left, chosen = dict(want.roles), []
    others = want.count - sum(left.values())
    for task in sorted(want.tasks, key=lambda task: sum(task.pod.requests.values())):
        if left.get(task.role):
            left[task.role] -= 1
        elif others:
            others -= 1
        else:
            continue
        chosen.append(task)
    return chosen
