"""The one surface through which everything outside the engine reads it.

Nothing here changes a later decision. What it hands out is the engine's own, so callers only read
it, and copy what they keep. Questions run between steps, never inside a trial.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.cluster.placed import Placed
from moorage.cluster.usage import NodeUsage
from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import (
    Assessed,
    Cause,
    Failure,
    InLine,
    MakingWay,
    NoRoom,
    Note,
    SpareMember,
    Tally,
    Unsupported,
    Untried,
)
from moorage.engine.diagnosing.completing import Diagnoser
from moorage.engine.diagnosing.holders import Holding
from moorage.engine.intake import Intake
from moorage.engine.making_room.move import Move
from moorage.engine.making_room.preempt import PreemptByPriority, ask_post_filter, post_filter
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.making_room.victims.rules import Moving
from moorage.engine.objects import Objects
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.demand import Demand
from moorage.engine.placing.diagnosis import Diagnosis, Rejection
from moorage.engine.placing.placer import Placer
from moorage.engine.state.past import ExpectedRun
from moorage.engine.state.recount import recount
from moorage.engine.state.reservations import Reservation
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, Hold, Job, Phase, Stage, Task, Want
from moorage.framework.extenders.plugin import Extenders
from moorage.framework.pod_plugin import Preempt
from moorage.framework.profile import Profiles
from moorage.framework.step import PluginError
from moorage.jobs.conventions import membership_of
from moorage.jobs.model import JobSettings
from moorage.objects.kinds import Namespace
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass
from moorage.objects.resources import Resources, total_of
from moorage.objects.windows import Window
from moorage.queues import Ask, Queue, QueueConfig, QueueTree
from moorage.queues.billing import bill
from moorage.queues.doubts import idle_quotas
from moorage.queues.model import Account
from moorage.queues.turns import in_turn

__all__ = [
    "ExpectedRun",
    "Gang",
    "Hold",
    "Job",
    "Judgement",
    "Phase",
    "Probe",
    "Rejection",
    "Stage",
    "Task",
    "View",
    "Want",
]


@dataclass(frozen=True)
class Judgement:
    """What the plugins make of one pod, alone, in the cluster as it is."""

    feasible: list[str] = field(default_factory=list)
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """By feasible node and plugin, the weighted score."""
    cause: Cause | None = None
    """Why no node is feasible."""
    diagnosis: Diagnosis | None = None
    """None if a plugin failed."""


class Probe(NamedTuple):
    """The cluster with a job's pods placed one by one, as far as the first that found no node."""

    stuck: Task
    rows: Sequence[int]
    """The node of each that found one."""
    needs: Mapping[str, int]
    """What `stuck` needs free on a node."""
    objections: Sequence[Rejection]
    """What every filter has against every node, for `stuck`."""
    nodes: Nodes
    free_before: Mapping[str, Ints]
    """What each node had of `needs` before any was placed."""
    domain: Mask | None
    """Where they were placed, if they must stay in one rack or the like."""


class View(EnginePart):
    """The engine's state, and answers to questions about it."""

    def __init__(
        self,
        state: SharedState,
        intake: Intake,
        objects: Objects,
        assessor: Assessor,
        placer: Placer,
        making_room: MakingRoom,
        attempts: Attempts,
        diagnoser: Diagnoser,
    ) -> None:
        super().__init__(state)
        self.cluster = state.ledger.cluster
        """For the few readers that check the columns themselves."""
        self._intake = intake
        self._objects = objects
        self._assessor = assessor
        self._placer = placer
        self._making_room = making_room
        self._diagnoser = diagnoser
        self.queues: QueueConfig | None = None
        self.tasks: Mapping[str, Task] = state.ledger.tasks
        """By UID."""
        self.departing: Collection[Task] = state.ledger.departing
        self.assumed: Collection[Task] = attempts.open
        """The pods that we have placed, and do not yet know to be bound."""
        self.attempts: Counter[tuple[str, str]] = state.outbox.attempts
        """By result (scheduled, unschedulable or error) and profile."""
        self.node = self.cluster.node
        self.get = self.cluster.get
        self.all_of = self.cluster.all
        self.holds = state.holds.all
        self.expected_run = state.past.expected_run
        self.expected_end = state.past.expected_end
        self.windows: Mapping[str, Window] = state.windows.by_node
        """By node, those in force or still to come."""
        self.memory = state.past.memory
        self.reservations: Mapping[Job, Reservation] = state.reservations.by_job

    @property
    def now(self) -> float:
        return self._clock.now

    @property
    def profiles(self) -> Profiles:
        return self._intake.profiles

    @property
    def tree(self) -> QueueTree | None:
        return self._ledger.tree

    @property
    def memory_version(self) -> tuple[int, int]:
        return self._state.past.version

    @property
    def preemption_attempts(self) -> int:
        return self._outbox.preemption_attempts

    @property
    def nodes(self) -> Nodes:
        """The columns, in which some held room counts as requested. `usage` leaves that out."""
        return Nodes(self.cluster)

    def row(self, node: str) -> int | None:
        """Where the node is in `nodes`."""
        return self.cluster.table.rows.get(node)

    def on(self, node: str) -> list[tuple[Task, Placed]]:
        """The pods that are on a node, being bound to it, or held there."""
        return [(self.tasks[uid], each) for uid, each in self.cluster.pods_on.get(node, {}).items()]

    def usage(self) -> NodeUsage:
        return NodeUsage.of(self.cluster, [hold.placed for _, hold in self.holds()])

    def recount(self) -> list[str]:
        """Work out the totals afresh, and list those that differ from the running ones."""
        return recount(self._ledger)

    def idle_quotas(self) -> list[str]:
        """A warning for each quota of something that no node has."""
        classes = self.cluster.objects.get(DeviceClass, {}).get("", {}).values()
        return list(idle_quotas(self.tree, self.cluster.table.nodes, classes)) if self.tree else []

    def finished(self, pod: Pod) -> tuple[Task, str, str] | None:
        """For a pod of ours that has no task: one like it, its gang's name, and its queue."""
        if (profile := self._intake.profile_for(pod)) is None:
            return None
        tree, namespace = self.tree, self.get(Namespace, pod.namespace)
        member = membership_of(pod, tree.config.service if tree else JobSettings())
        queue = tree.path_for(pod, namespace) if tree else ""
        return Task(pod, profile, self.now), member.key if member else "", queue

    def waits(self, task: Task) -> bool:
        """Whether the pod is pending, and ours."""
        known = self.tasks.get(task.pod.uid) is task
        return known and task.profile is not None and task.placed is None and not task.leaving

    def cause(self, task: Task) -> Cause:
        """Why a pending pod waits, as of its last attempt."""
        if (task := _speaker_for(task)).nominated:
            return MakingWay(task.nominated)
        job = task if task.stage else task.job
        if job.stage is Stage.FOLLOWING and task.cause is not None and task in job.pending:
            return _as_told(self._backlog.alike[job.alike].cause, job, task.cause)
        return task.barred or task.cause or Untried()

    def in_turn(self, jobs: Mapping[Job, Sequence[Task]]) -> list[Job]:
        """These jobs, given with their pending pods, as they would go if each started in turn."""
        asks = {tuple(task.ask for task in tasks if task.ask): job for job, tasks in jobs.items()}
        order = in_turn(self.tree, [each for each in asks if each]) if self.tree else ()
        queued = [asks[each] for each in order]
        others = [job for job, tasks in jobs.items() if not any(task.ask for task in tasks)]
        barred = [job for job in others if jobs[job][0].barred or jobs[job][0].stage is Stage.GATED]
        rest = sorted(
            set(others) - set(barred), key=lambda job: (jobs[job][0].sort_key, jobs[job][0].serial)
        )
        return [*rest, *queued, *barred]

    # Questions

    def judge(self, pod: Pod, *, raising: bool = False) -> Judgement:
        """Unless `raising`, a plugin's error becomes the cause."""
        if known := self.tasks.get(pod.uid):
            if known.terms.unsupported:
                return Judgement(cause=Unsupported(known.terms.unsupported))
            pod = known.terms.amended(pod)
        task = Task(pod, self._intake.profile_for(pod) or self.profiles.default, self.now)
        pipeline = self._placer.pipeline(task)
        try:
            with self._question(task.want, reserved=False):
                # The pod may be known already: nominated, or in a shadow even bound.
                if known:
                    self._holds.set(known, None)
                    self._ledger.lift(known)
                diagnosis = pipeline.diagnose(pod, sample=False)
                if not len(diagnosis.feasible):
                    return Judgement(
                        cause=self._as_kube_scheduler(task, diagnosis), diagnosis=diagnosis
                    )
                totals = {
                    n: s.tolist() for n, s in pipeline.scores(pod, diagnosis.feasible).items()
                }
        except (PluginError, ValueError) as error:
            if raising:
                raise
            return Judgement(cause=Failure(str(error)))
        names = [self.cluster.table.names[row] for row in diagnosis.feasible.tolist()]
        scores = {
            name: {plugin: column[index] for plugin, column in totals.items()}
            for index, name in enumerate(names)
        }
        return Judgement(names, scores, None, diagnosis)

    def assess(self, want: Want, lifted: Sequence[Task] = ()) -> Cause | None:
        """What a decision would have against these pods now, without the holds of `lifted`."""
        try:
            with self._assessing(want, lifted) as found:
                return found.cause if found else None
        except (PluginError, ValueError) as error:
            return Failure(str(error))

    def holding(self, want: Want) -> Holding:
        """Who has what these pods wait for."""
        with suppress(PluginError, ValueError), self._assessing(want, want.tasks) as found:
            if found is not None and found.cause.outlook != "never":
                return self._diagnoser.holding(found)
        return Holding({}, [])

    def victims(self, want: Want, lifted: Sequence[Task] = ()) -> list[Task] | None:
        """Whom these pods would evict to start. None if they could not."""
        with suppress(PluginError, ValueError), self._assessing(want, lifted) as found:
            return self._diagnoser.victims(found) if found else []
        return None

    def present_causes(self) -> Callable[[Task], Cause]:
        """Tells why a pending pod waits now. It is good until the engine goes on."""
        known: dict[Job, Cause] = {}
        told: dict[tuple[Job, int], Cause] = {}

        def present(task: Task) -> Cause:
            task = _speaker_for(task)
            last, job = self.cause(task), task if task.stage else task.job
            by_extender = Extenders.name in last.plugins  # a question asks none
            if by_extender or not isinstance(last, Assessed | Untried) or not job.stage:
                return last
            if (key := (job, id(getattr(last, "quota", None)))) not in told:
                follows = job.stage is Stage.FOLLOWING
                first = self._backlog.alike[job.alike].first if follows else job
                if first not in known:
                    known[first] = self.assess(first.want) or InLine()
                told[key] = _as_told(known[first], job, last)
            return told[key]

        return present

    def moves(self, want: Want) -> dict[Task, str]:
        """The fewest running pods, marked or not, that could go to these nodes and let it start."""
        room = None
        with suppress(PluginError, ValueError), self._assessing(want, want.tasks) as found:
            if found is not None and isinstance(found.cause, NoRoom):
                room = self._making_room.strategy(Move).plan(found, Moving(any_pod=True))
        return (
            {each.job.pending[0]: next(iter(each.held)) for each in room.reservations}
            if room
            else {}
        )

    @contextmanager
    def probe(self, want: Want, lifted: Sequence[Task] = ()) -> Iterator[Probe]:
        """For a closer look at pods that `assess` found no room for."""
        placer, nodes = self._placer, self.nodes
        with self._assessing(want, [*want.tasks, *lifted]):  # which chooses its flavours
            names = {name for t in want.tasks for name in placer.pipeline(t).needs(t.pod)}
            free = {name: np.maximum(nodes.free(name), 0) for name in names}
            stuck, rows, domain = want.tasks[0], list[int](), self._roomiest(want)
            for task in want.tasks[: want.count]:
                if (row := placer.find(task, domain)) is None:
                    stuck = task
                    break
                placer.put(task, row)
                rows.append(row)
            pipeline, pod = placer.pipeline(stuck), stuck.pod
            needs, objections = pipeline.needs(pod), pipeline.objections(pod)
            yield Probe(stuck, rows, needs, objections, nodes, free, domain)

    def _roomiest(self, want: Want) -> Mask | None:
        """Of the domains in which the pods must stay."""
        demand = Demand(self.cluster, self._placer.pipeline, want)
        if (
            not want.required
            or not (domains := demand.domains(want.required, None, want.anchors)).any()
        ):
            return None
        kind, free = demand.kinds[0], demand.free()
        # Where no pod fits, the nodes that would take one if they had room break the tie.
        slots = np.bincount(domains, kind.slots(free) + kind.nodes() / (len(domains) + 1))
        slots[np.bincount(domains) == 0] = -1
        return np.asarray(domains == slots[1:].argmax() + 1)

    def stand_in(self, task: Task, edited: Pod) -> Task:
        """A pending pod as it would be after an edit, for a question."""
        other = Task(edited, task.profile, task.seen_at, task.serial)
        other.gang, other.role, other.terms = task.gang, task.role, task.terms
        if task.ask is not None:
            other.ask = Ask(edited, task.ask.application, {**edited.requests, "pods": 1}, 0)
            other.ask.admitted, other.ask.classes = task.ask.admitted, task.ask.classes
            bill(other.ask, total_of([other.ask.requests, task.ask.claimed]), ())
        return other

    @contextmanager
    def supposing(
        self,
        objects: Iterable[Node | Pod],
        bounds: Mapping[Account, tuple[Resources, int]],
        guarantees: Mapping[Queue, Resources],
    ) -> Iterator[None]:
        """Questions asked in here see these nodes, running pods, maximums and guarantees."""
        with ExitStack() as restore:
            for obj in objects:
                if isinstance(obj, Node):
                    restore.callback(self._objects.suppose, obj, old := self.node(obj.name))
                    self._objects.suppose(old, obj)
                else:
                    if (known := self.tasks.get(obj.uid)) and known.placed:
                        self.cluster.remove(known.placed)
                        restore.callback(self.cluster.add, known.placed)
                    self.cluster.add(placed := Placed(obj, obj.spec.node_name))
                    restore.callback(self.cluster.remove, placed)
            for account, (most, applications) in bounds.items():
                restore.callback(setattr, account, "max", account.max)
                restore.callback(setattr, account, "max_applications", account.max_applications)
                account.max, account.max_applications = most, applications
            for queue, guaranteed in guarantees.items():
                restore.callback(setattr, queue, "guaranteed", queue.guaranteed)
                queue.guaranteed = guaranteed
            yield

    @contextmanager
    def _assessing(self, want: Want, lifted: Sequence[Task]) -> Iterator[Assessment | None]:
        """None if the pods could start."""
        with self._question(want, lifted) as job:
            found = self._assessor.assess(job, want, keep=False)
            if isinstance(found, Assessment):
                ask_post_filter(found)
                found.cause = self._diagnoser.complete(found)
            yield found if isinstance(found, Assessment) else None

    @contextmanager
    def _question(
        self, want: Want, lifted: Sequence[Task] = (), reserved: bool = True
    ) -> Iterator[Job]:
        """Gives the job that these pods stand for."""
        lead, ties = want.tasks[0], self._placer.ties
        job = lead.gang if lead.gang and lead.gang.pending else self.tasks.get(lead.pod.uid, lead)
        self._running.refresh()
        self._holds.show_to(want.tasks)
        if reserved:
            self._reservations.show_to(job, want)
        draws = ties.draws
        try:
            with self._holds.trial(lifted):
                yield job
        finally:
            ties.draws = draws

    def _as_kube_scheduler(self, task: Task, diagnosis: Diagnosis) -> Cause:
        notes, request = post_filter(task, diagnosis)
        if isinstance(request, Preempt) and self.tree is None:
            preempting = self._making_room.strategy(PreemptByPriority)
            found = preempting.for_pod(task, request.below_priority, diagnosis, departing=False)
            notes = [*notes, Note(f"preemption: {found}")] if isinstance(found, Tally) else []
        return NoRoom(diagnosis.tally(), notes=notes, plain=True)


def _speaker_for(task: Task) -> Task:
    """A member that its gang can start without waits for whatever the gang does."""
    spare = isinstance(task.cause, SpareMember) and task.gang and task.gang.pending
    return spare[0] if spare else task


def _as_told(cause: Cause, job: Job, last: Cause) -> Cause:
    """The cause of a job that is alike, with what is this job's own."""
    if not isinstance(cause, NoRoom):
        return cause
    quota = last.quota if isinstance(last, NoRoom) else None
    if (cause.gang, cause.quota) == (job.gang_name, quota):
        return cause
    return replace(cause, gang=job.gang_name, quota=quota)
