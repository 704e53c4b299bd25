"""The engine: events go in, actions come out. The same events and seed give the same actions."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.engine import topics
from moorage.engine.actions import (
    Action,
    Bind,
    CreatePod,
    Write,
)
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.consultations import Consultations
from moorage.engine.decisions import Decisions
from moorage.engine.failures import Failures
from moorage.engine.gangs import Gangs
from moorage.engine.intake import Intake
from moorage.engine.judging import Judgement, judge
from moorage.engine.ledger import Ledger
from moorage.engine.listeners import Listeners
from moorage.engine.outbox import Outbox
from moorage.engine.pipeline import Pipeline, TieBreaker
from moorage.engine.placeholders import Placeholders
from moorage.engine.planner import Planner
from moorage.engine.preemption import Preemption
from moorage.engine.recount import recount
from moorage.engine.rewrites import Rewrites
from moorage.engine.roster import Roster
from moorage.engine.tasks import Task, Waiting
from moorage.framework.extenders.advice import Advice
from moorage.framework.profile import FIT, Profiles
from moorage.framework.step import PluginError
from moorage.framework.view import ClusterView
from moorage.objects.kinds import Namespace, PodDisruptionBudget, PriorityClass
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.podgroup import POD_GROUP_KINDS
from moorage.plugins._resources import ResourceSpec
from moorage.plugins.node_resources_fit import NodeResourcesFit, ScoringStrategy
from moorage.queues import QueueConfig, QueueTree

_OWN_KINDS = (Namespace, PriorityClass, PodDisruptionBudget, *POD_GROUP_KINDS, Node, Pod)


class Engine:
    """Apply the other objects first, then the bound pods, then the pending ones, oldest first.

    `take_all` schedules pending pods whatever their scheduler name. Bound pods then count as
    ours, and so use quota, if `also_ours` is None or has their scheduler name. Without
    `timeouts`, nothing happens merely because time has passed without progress: no sweeps, gang
    timeouts or retries of errors. Without `cached`, every answer is computed afresh.
    """

    def __init__(
        self,
        profiles: Profiles,
        queues: QueueConfig | None = None,
        *,
        seed: int = 0,
        take_all: bool = False,
        also_ours: Collection[str] | None = None,
        timeouts: bool = True,
        cached: bool = True,
    ) -> None:
        self._ties, self._cached = TieBreaker(seed), cached
        ledger = self.ledger = Ledger()
        backlog = self.backlog = Backlog(profiles.settings, timeouts)
        outbox = self.outbox = Outbox()
        planner = self.planner = Planner(ledger)
        roster = self.roster = Roster(ledger, backlog)
        preemption = self.preemption = Preemption(ledger, planner)
        failures = self.failures = Failures(ledger, planner, cached)
        attempts = self.attempts = Attempts(ledger, backlog, outbox, planner, roster.mark, timeouts)
        placeholders = Placeholders(ledger, backlog, outbox, planner, attempts, roster.mark, seed)
        self._placeholders = placeholders
        self._gangs = Gangs(ledger, backlog, outbox, attempts, placeholders, roster, timeouts)
        asking = self._asking = Consultations(ledger, backlog, outbox, planner, preemption.budgets)
        self._decisions = Decisions(
            ledger, backlog, outbox, planner, preemption, attempts, failures, placeholders, asking
        )
        self._intake = Intake(
            ledger, backlog, outbox, attempts, roster, profiles, take_all, also_ours
        )
        self._listeners = Listeners(ledger.cluster)
        self._rewrites = Rewrites()
        self._problems: deque[tuple[Object, str, str]] = deque(maxlen=1000)
        """Warnings about objects. They wait here, since a standby hands over no actions."""
        self._capacity_version = self._placement_version = -1
        self.profiles = profiles
        self.queues: QueueConfig | None = None
        self._listeners.attach(profiles)
        self.configure(profiles, queues)

    @property
    def kinds(self) -> list[type[Object]]:
        """What to watch or read, in the order in which to apply it at the start."""
        wanted = [kind for kind in self.profiles.kinds if kind not in _OWN_KINDS]
        return [*wanted, *_OWN_KINDS]

    @property
    def tree(self) -> QueueTree | None:
        return self.ledger.tree

    @property
    def now(self) -> float:
        return self.ledger.now

    # Events

    def set_time(self, now: float) -> None:
        self.ledger.now = self.backlog.now = max(now, self.ledger.now)

    def apply(self, obj: Object) -> None:
        """An object was added or changed."""
        try:
            if isinstance(obj, Pod):
                self._intake.apply(obj)
            else:
                self._replace(obj, obj)
        except Exception as error:  # one object must not stop the cluster
            self._defect(obj, error)

    def delete(self, obj: Object) -> None:
        try:
            if isinstance(obj, Pod):
                self._intake.delete(obj)
            else:
                self._replace(obj, None)
        except Exception as error:
            self._defect(obj, error)

    def _replace(self, like: Object, new: Any) -> None:
        cluster = self.ledger.cluster
        if isinstance(like, Node):
            self._node_changed(cluster.node(like.name), new)
        else:
            self._object_changed(cluster.get(type(like), like.name, like.namespace), new)

    def _defect(self, obj: Object, error: Exception) -> None:
        self._problems.append((obj, "SchedulerError", self.outbox.defect(obj, error)))

    def prepared(self, attempt: int) -> None:
        self.attempts.prepared(attempt)

    def prepare_failed(self, attempt: int, error: PluginError) -> None:
        self.attempts.prepare_failed(attempt, error)

    def consulted(self, attempt: int, answers: Sequence[Advice] | PluginError) -> None:
        self._asking.answered(attempt, answers)

    def bound(self, bind: Bind) -> None:
        task = self.ledger.tasks.get(bind.pod.metadata.uid)
        if task is not None and task.bind is bind:
            self.attempts.bound(task)

    def bind_failed(self, bind: Bind, message: str) -> None:
        task = self.ledger.tasks.get(bind.pod.metadata.uid)
        if task is not None and task.bind is bind:
            self.attempts.bind_failed(task, message)

    def write_failed(self, action: Write, message: str) -> None:
        if isinstance(action, CreatePod):
            name = action.manifest["metadata"]["name"]
            for gang in [each for each in self.roster.gangs.values() if name in each.creating]:
                self._placeholders.creation_failed(gang, name, message)
        else:
            self._rewrites.failed(action, self.now)

    def configure(self, profiles: Profiles, queues: QueueConfig | None) -> None:
        """Take a new configuration whole, or raise InputError and change nothing."""
        ledger = self.ledger
        if ledger.tree is not None and queues is not None and queues is not self.queues:
            ledger.tree.reconfigure(queues, ledger.now)
        if profiles is not self.profiles:
            self._listeners.attach(profiles)
        readmit = profiles is not self.profiles or (queues is None) != (ledger.tree is None)
        self.profiles, self.queues = profiles, queues
        self._intake.profiles, self.backlog.settings = profiles, profiles.settings
        self._build_pipelines()
        if readmit:
            self._readmit()
        if ledger.tree is not None:
            for ask in sorted(ledger.tree.recovered(), key=lambda ask: ask.created):
                self._intake.rebook(ask.owner)
        self._gangs.scheduler_names = tuple(profiles.by_name)
        self.preemption.table.reset()
        self.backlog.wake_all()
        for gang in self.roster.gangs.values():
            self.roster.mark(gang)

    # Decisions

    def step(self, limit: int = 64) -> list[Action]:
        """Make up to `limit` decisions, and return every action not yet handed over."""
        self.roster.deciding = True
        self._catch_up()
        if any(type(action) is CreatePod for action in self.outbox.actions):
            return self.outbox.take()  # so that the gang need not miss its turn
        backlog, decide, marked = self.backlog, self._decisions.decide, self.roster.marked
        for _ in range(limit):
            if marked:
                self._gangs.review_due()
            unit = backlog.pop()
            if unit is None:
                break
            decide(unit)
            if type(unit) is not Task and len(unit.pending) > 1:
                break  # a gang is a slice's worth of work
        self._decisions.scale_ups.review()
        return self.outbox.take()

    @property
    def ready(self) -> bool:
        """Whether `step` has something to do now."""
        due = self.next_time()
        return bool(
            self.outbox.actions
            or self.roster.marked
            or self.backlog.ungated
            or self.backlog.ready
            or self._asking.due
            or self._problems
            or (self.tree is not None and self.tree.placement_version != self._placement_version)
            or (due is not None and due <= self.now)
        )

    def next_time(self) -> float | None:
        """When there will be something to do even if no event comes."""
        times = (
            self.backlog.next_time(),
            self._gangs.next_time(),
            self.attempts.next_time(),
            self._rewrites.next_time(),
            self._decisions.scale_ups.next_time(),
            self.ledger.tree.next_time() if self.ledger.tree else None,
        )
        return min((time for time in times if time is not None), default=None)

    # Questions

    def judge(self, pod: Pod) -> Judgement:
        """What the plugins make of a pending pod, alone, in the cluster as it is."""
        task = Task(pod, self._intake.profile_for(pod) or self.profiles.default, self.now)
        return judge(task, self.ledger, self.planner, self.failures, self.preemption)

    def node_supposed(self, old: Node | None, new: Node | None) -> None:
        """A question has changed a node in the columns, or changed it back. This wakes nobody."""
        self._listeners.object_changed(old, new)
        for pipeline in self.planner.pipelines.values():
            pipeline.changed(Node)
        self.failures.forget()

    def waiting(self, uid: str) -> Waiting | None:
        task = self.ledger.tasks.get(uid)
        return (task.verdict or task.waiting) if task else None

    def uses(self, profiles: Profiles) -> bool:
        """Whether an attempt is still open that may yet call the plugins of replaced profiles."""
        old = set(profiles.by_name.values())
        return any(task.bind and task.bind.profile in old for task in self.attempts.open)

    def recount(self) -> list[str]:
        """Work out the totals afresh, and list those that differ from the running ones."""
        return recount(self.ledger)

    def _catch_up(self) -> None:
        """Do what is due, other than decisions."""
        ledger, tree = self.ledger, self.ledger.tree
        if ledger.departing:
            ledger.give_up_on_stuck()
        if tree is not None:
            tree.tick(ledger.now)
        self.backlog.set_time(ledger.now)
        self.attempts.retry_due()
        self._asking.call_next()
        self.outbox.actions += self._rewrites.due(ledger)
        for regarding, note in self._listeners.take_problems():
            self.outbox.warn(regarding, "PluginFailed", note)
        while self._problems:
            self.outbox.warn(*self._problems.popleft())
        if tree is not None and tree.placement_version != self._placement_version:
            self._placement_version = tree.placement_version
            self.backlog.notify(topics.QUEUES)
        ungated, self.backlog.ungated = self.backlog.ungated, {}
        for task in ungated:
            if isinstance(task, Task) and not (task.stage or task.placed or task.leaving):
                self._intake.admit(task)
        self._gangs.review_due()
        if tree is None:
            return
        if self._capacity_version != ledger.node_version:
            self._capacity_version = ledger.node_version
            tree.set_capacity(ledger.cluster.table.capacity())
        for excess in tree.quota_preemptions(ledger.now, repeat=self.backlog.sweeps):
            for victims in self.preemption.over_maximum(excess):
                for victim in victims:
                    self.preemption.budgets.spend(victim.pod)
                    self.attempts.evict(victim, excess.reason)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        cluster = self.ledger.cluster
        changes: list[Hashable]
        if new is None:
            if old is None:
                return
            cluster.remove_node(old.name)
            changes = [topics.NODE_REMOVED]
        else:
            changes = [topics.NODE_ADDED] if old is None else [*topics.of_node(old, new)]
            if not changes:
                return
            try:
                cluster.put_node(new)
            except ValueError:  # with no capacity that we can read, it can take nothing
                self._node_changed(old, None)
                return
            self.preemption.table.changed(new.name)
        self.ledger.node_version += not {"images", "annotations"}.issuperset(changes)
        self._changed(Node, old, new, changes)

    def _object_changed(self, old: Any, new: Any) -> None:
        cluster, obj = self.ledger.cluster, new or old
        if obj is None:
            return
        if new is None:
            cluster.remove_object(old)
        else:
            cluster.put_object(new)
        if isinstance(obj, POD_GROUP_KINDS):
            self.roster.object_changed(obj)
        if old is not None and new is not None and _same_but_for_version(old, new):
            self._listeners.object_changed(old, new)
            return
        if isinstance(obj, PodDisruptionBudget) and self.preemption.budgets.update(old, new):
            self.preemption.table.reset()
        if isinstance(obj, Namespace):
            self._namespace_changed(obj, present=new is not None)
        self._changed(type(obj), old, new, [])

    def _namespace_changed(self, namespace: Namespace, present: bool) -> None:
        tree = self.ledger.tree
        if tree is not None and present:
            problems = tree.update_namespace(namespace)
            self._problems.extend((namespace, "InvalidQuota", problem) for problem in problems)
        elif tree is not None:
            tree.remove_namespace(namespace.name)

    def _changed(self, kind: type[Object], old: Any, new: Any, changes: list[Hashable]) -> None:
        self._listeners.object_changed(old, new)
        for pipeline in self.planner.pipelines.values():
            pipeline.changed(kind)
        self.failures.forget()
        self.backlog.notify(kind, *changes)

    def _build_pipelines(self) -> None:
        strategy = _scoring_strategy(self.queues)
        self.planner.pipelines = {}
        for name, profile in self.profiles.by_name.items():
            fit = profile.steps.get(FIT)
            if fit is not None and isinstance(fit.plugin, NodeResourcesFit):
                fit.plugin.score_by(strategy)
            self.planner.pipelines[name] = Pipeline(
                profile, self.ledger.cluster, self._ties, self._cached
            )
        self.failures.forget()

    def _readmit(self) -> None:
        """Queues came or went, or the plugins changed: put each pod where it now belongs."""
        ledger, intake = self.ledger, self._intake
        self._asking.reset()
        tasks = sorted(ledger.tasks.values(), key=lambda task: task.pod.created)
        for unit in (*self.roster.gangs.values(), *tasks):
            self.backlog.remove(unit)
        if (self.queues is None) != (ledger.tree is None):
            ledger.tree = self.backlog.tree = QueueTree(self.queues) if self.queues else None
            self._capacity_version = -1
            for task in tasks:
                task.ask = None
            for namespace in ClusterView(ledger.cluster, self.profiles.api).list(Namespace):
                self._namespace_changed(namespace, present=True)
        for task in tasks:
            task.profile = intake.profile_for(task.pod)
            if task.profile is None:
                intake.disown(task)
            elif task.placed is not None:
                intake.enrol_placed(task)
            elif not task.leaving and not task.pod.spec.node_name:
                intake.admit(task)


def _same_but_for_version(old: Object, new: Object) -> bool:
    return (
        replace(old, metadata=replace(old.metadata, resource_version=new.metadata.resource_version))
        == new
    )


def _scoring_strategy(queues: QueueConfig | None) -> ScoringStrategy | None:
    policy = queues.partition.node_sort if queues else None
    if policy is None:
        return None
    heaviest = max(policy.weights.values(), default=0)
    resources = tuple(
        ResourceSpec(name, max(1, round(100 * weight / heaviest)))
        for name, weight in policy.weights.items()
        if weight > 0
    )
    return ScoringStrategy(
        "MostAllocated" if policy.type == "binpacking" else "LeastAllocated", resources
    )
