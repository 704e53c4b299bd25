"""Whether a job can start now, and if not, why. Deciding and explaining both ask this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from moorage.cluster.nodes import Nodes
from moorage.engine.causes import AwaitingTotal, Cause, NoRoom, Note, OverQuota
from moorage.engine.placing.arranging import Arranger, Plan
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.shared import SharedState
from moorage.engine.state.tasks import Gang, HoldKind, Job, Task, Want

BeforePlacing = Callable[[Want, Mapping[Task, str]], None]
"""Called once quota admits the pods, with the nodes that are held for them."""


@dataclass
class Assessment:
    job: Job
    want: Want
    placed: Sequence[Task] = ()
    cause: Cause | None = None
    """None if the pods have been placed."""
    stuck: Task | None = None
    """If the nodes are the cause, the first pod that found none."""
    diagnosis: Diagnosis | None = None
    """Of that pod."""
    wake: Wake = field(default_factory=Wake)
    """What could change the answer. Each way of making room adds what it waits for."""
    notes: list[Note] = field(default_factory=list)
    """What those add to the message."""


class Assessor:
    """Asks the quota, and then the nodes."""

    def __init__(self, state: SharedState, arranger: Arranger) -> None:
        self._clock, self._ledger, self._holds, self._backlog, self._outbox = state
        self._arranger = arranger

    def assess(
        self, job: Job, want: Want, *, keep: bool, before_placing: BeforePlacing | None = None
    ) -> Assessment:
        """With `keep`, pods that fit stay placed. Otherwise nothing changes."""
        if keep and type(job) is Task and job.gang is None and job.hold is None:
            return self._assess_pod(job, want, before_placing)
        if isinstance(job, Gang) and (short := self._short_of_total(job, want)):
            wake = Wake({topics.POD_LEFT, topics.NODE_ADDED, "allocatable"})
            return Assessment(job, want, cause=short, wake=wake)
        ledger, plan = self._ledger, Plan()
        held = {task: task.hold.placed.node for task in want.tasks if task.hold}
        paid = all(task.hold and task.hold.kind is HoldKind.SLOT for task in want.tasks)
        with self._holds.trial(job, want) as trial:
            blocked = None if paid else ledger.blocked(want.cheapest())
            if blocked is None:
                if before_placing:
                    before_placing(want, held)
                plan = self._arranger.plan(want, held)
                blocked = None if paid else ledger.blocked(plan.placed)
            if blocked is not None:
                return Assessment(job, want, cause=OverQuota(blocked))
            if plan.stuck is not None:
                return self._no_room(job, want, plan)
            if keep:
                trial.keep()
        if keep:
            self._use_up(job, held, plan.placed)
        return Assessment(job, want, plan.placed)

    def _assess_pod(
        self, task: Task, want: Want, before_placing: BeforePlacing | None
    ) -> Assessment:
        """The common case, which needs no trial."""
        if task.ask is not None and (blocked := self._ledger.blocked(want.tasks)):
            return Assessment(task, want, cause=OverQuota(blocked))
        if before_placing:
            before_placing(want, {})
        row = self._arranger.pipeline(task).choose(task.pod)
        if row is None:
            return self._no_room(task, want, Plan(stuck=task))
        self._arranger.put(task, row)
        return Assessment(task, want, want.tasks)

    def _use_up(self, job: Job, held: Mapping[Task, str], placed: Sequence[Task]) -> None:
        """The job is placed, so whatever else was held for it is free again."""
        self._ledger.set_awaited(job, ())
        for task in held.keys() - placed:
            self._ledger.settle(task, False)
        if any(not task.placed or task.placed.node != node for task, node in held.items()):
            self._backlog.notify(topics.POD_LEFT)

    def _short_of_total(self, gang: Gang, want: Want) -> Cause | None:
        """A job's declared total may cover pods to come, such as a driver's executors."""
        spec = gang.spec
        if spec is None or spec.placeholders or gang.urgent:
            return None
        for name, total in spec.total.items():
            if name != "pods" and total > sum(t.pod.requests.get(name, 0) for t in want.tasks):
                with self._holds.trial(gang, want):
                    if total > Nodes(self._ledger.cluster).free(name).clip(0).sum(dtype=float):
                        return AwaitingTotal(gang.name, name, total)
        return None

    def _no_room(self, job: Job, want: Want, plan: Plan) -> Assessment:
        task = plan.stuck
        assert task is not None
        diagnosis = plan.diagnosis or self._arranger.diagnose(task)
        wake, topology = Wake(diagnosis.wake_topics()), ""
        if task.gang and (spec := task.gang.spec):
            wake.topics |= {topics.POD_LEFT, "labels"}
            topology = spec.root.required_topology if len(diagnosis.feasible) else ""
        plugins = tuple(step.name for step in diagnosis.steps)
        name = job.name if isinstance(job, Gang) else ""
        cause = NoRoom(diagnosis.tally(), plugins, name, want.count, plan.fitting, topology)
        return Assessment(job, want, (), cause, task, diagnosis, wake)
