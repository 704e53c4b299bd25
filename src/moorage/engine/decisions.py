"""Deciding one unit: place it, make room for it, or say why it waits."""

from moorage.cluster.nodes import Nodes
from moorage.engine import topics
from moorage.engine.actions import SetStatus
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.consultations import Consultations, Deferred
from moorage.engine.diagnosis import Diagnosis
from moorage.engine.failures import Failures
from moorage.engine.ledger import Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.placeholders import Placeholders
from moorage.engine.planner import Plan, Planner
from moorage.engine.preemption import Preemption
from moorage.engine.room import Retry, Room, cheapest
from moorage.engine.rules import ByPriority
from moorage.engine.scale_ups import ScaleUps
from moorage.engine.tasks import Gang, Stage, Task, Unit, Waiting, Want
from moorage.framework.pod_plugin import Amend, Preempt
from moorage.framework.step import PluginError
from moorage.objects.kinds import Namespace
from moorage.objects.quantity import format_amount
from moorage.queues import Blocked, conflicts_in

_RECLAIM_AGAIN_SECONDS = 15.0
_DAEMON_SET_RANK = 2.0**32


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
        self.scale_ups = ScaleUps(ledger, outbox)
        self._room = Room(ledger, backlog, outbox, planner, preemption, attempts, consultations)

    def decide(self, unit: Unit) -> None:
        self.scale_ups.tried(unit)
        try:
            if self._backlog.settings.extenders:
                self._decide_in_turn(unit)
            else:
                self._decide(unit)
        except Exception as error:  # one pod, or one plugin, must not stop the cluster
            message = str(error)
            if not isinstance(error, PluginError):
                message = self._outbox.defect(unit.pending[0].pod, error)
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
        self._outbox.tell([task], verdict)
        if verdict.kind == "rejected":
            self._backlog.park(task, (topics.QUEUES, Namespace), stage=Stage.GATED)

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
        elif not self._room.backfill(task):
            self._no_room(task, Want((task,)), Plan(stuck=task))

    def _decide_group(self, unit: Unit, want: Want) -> None:
        ledger = self._ledger
        held = {task: task.hold.placed.node for task in want.tasks if task.hold}
        paid = all(task.hold and task.hold.inherited for task in want.tasks)
        plan = Plan()
        if isinstance(unit, Gang) and self._waits_for_declared_total(unit):
            return
        with self._room.trial(want) as trial:
            blocked = None if paid else self._preemption.blocked(cheapest(want))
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
        elif self._room.victims_remain(unit, want, blocked is not None):
            self._room.wait_for_victims(unit)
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
            with self._room.trial(gang.want):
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

    def _over_quota(self, unit: Unit, want: Want, blocked: Blocked) -> None:
        waiting, retry = Waiting("quota", blocked.message, blocked), Retry(set())
        self._consultations.before_making_room(want)
        if (
            blocked.kind == "queue"
            and not blocked.never
            and self._room.preempt(unit, want, retry, waiting)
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
            with self._room.trial(want):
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
            if self._room.preempt(unit, want, retry, waiting):
                return
            if isinstance(unit, Task) and unit.ask is not None:
                tree.set_hopeless([unit.ask], not diagnosis.evictable().any())
        elif isinstance(preempt, Preempt):
            below = preempt.below_priority
            if isinstance(unit, Gang):
                below = min(below, *(each.pod.priority for each in want.tasks))
            failure = self._room.outrank(unit, want, ByPriority(below), diagnosis, waiting)
            if failure is None:
                return
            notes += [f"preemption: {failure}"] if failure else []
        if isinstance(unit, Gang):
            reserved = self._room.reserve(unit, plan.fitting, retry)
        else:
            reserved = self._room.reserve_for_pod(task, diagnosis, retry)
        if not reserved:
            self._attempts.drop_holds(unit)
        if task.gang is None:
            waiting = waiting._replace(message=diagnosis.message(notes))
        doubtful = not (len(diagnosis.feasible) or diagnosis.evictable().any())
        self.scale_ups.ask(unit, want, cheapest(want), waiting, doubtful)
        self._backlog.failed(unit)
        self._backlog.park(unit, retry.topics, retry.at)

    def _diagnose(self, task: Task, want: Want) -> Diagnosis:
        with self._room.trial(want):
            return self._failures.diagnose(task)
