"""The engine: events go in, actions come out. The same events and seed give the same actions."""

import math
from collections.abc import Collection, Sequence

from moorage.engine.actions import (
    Action,
    Bind,
    CreatePod,
    Write,
)
from moorage.engine.binding.attempts import Attempts
from moorage.engine.binding.retries import WriteRetries
from moorage.engine.binding.scale_ups import ScaleUps
from moorage.engine.consulting import ConsultingDecider
from moorage.engine.deciding import Decider
from moorage.engine.diagnosing.completing import Diagnoser
from moorage.engine.gangs.membership import Memberships
from moorage.engine.gangs.phases import Gangs
from moorage.engine.gangs.placeholders import Placeholders
from moorage.engine.intake import Intake
from moorage.engine.making_room.strategies import MakingRoom
from moorage.engine.objects import Objects
from moorage.engine.placing.assessment import Assessor
from moorage.engine.placing.flavors import capacity_of
from moorage.engine.placing.placer import Placer
from moorage.engine.retelling import Retelling
from moorage.engine.state import topics
from moorage.engine.state.shared import SharedState
from moorage.engine.state.tasks import Stage, Task
from moorage.engine.view import View
from moorage.engine.waiting import Waiting
from moorage.framework.extenders.advice import Advice
from moorage.framework.profile import Profiles
from moorage.framework.step import PluginError
from moorage.jobs.conventions import GROUP_KINDS
from moorage.objects.kinds import Namespace, PodDisruptionBudget, PriorityClass
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.queues import QueueConfig
from moorage.queues.memory import Memory
from moorage.queues.tree import QueueTree

_OWN_KINDS: tuple[type[Object], ...] = (
    Namespace,
    PriorityClass,
    PodDisruptionBudget,
    *GROUP_KINDS,
    Node,
    Pod,
)


class Engine:
    """Apply the other objects first, then the bound pods, then the pending ones, oldest first.

    `take_all` schedules pending pods whatever their scheduler name. Bound pods then count as
    ours, and so use quota, if `also_ours` is None or has their scheduler name. `planning` gives
    it a plan's clock. Without `cached`, every answer is computed afresh. `retells` keeps
    the conditions of parked jobs up to date, for a driver that writes them.
    """

    def __init__(
        self,
        profiles: Profiles,
        queues: QueueConfig | None = None,
        *,
        seed: int = 0,
        take_all: bool = False,
        also_ours: Collection[str] | None = None,
        planning: bool = False,
        cached: bool = True,
        retells: bool = False,
    ) -> None:
        state = self._state = SharedState(profiles.settings, planning)
        self._clock, self._ledger = state.clock, state.ledger
        self._backlog, self._outbox = state.backlog, state.outbox
        placer = self._placer = Placer(state, seed, cached)
        memberships = self._memberships = Memberships(state)
        attempts = self._attempts = Attempts(state, placer, memberships.mark)
        placeholders = Placeholders(state, placer, attempts, memberships, seed)
        self._gangs = Gangs(state, attempts, placeholders, memberships)
        self._intake = Intake(state, attempts, memberships, profiles, take_all, also_ours)
        assessor = Assessor(state, placer)
        making_room = self._making_room = MakingRoom(state, placer, assessor, attempts)
        self._scale_ups = ScaleUps(state.ledger, state.outbox)
        diagnoser = Diagnoser(state, placer, making_room)
        waiting = Waiting(state, placer, diagnoser, self._scale_ups)
        parts = state, placer, assessor, making_room, attempts, self._gangs, waiting
        self._plain, self._consulting = Decider(*parts), ConsultingDecider(*parts)
        self._objects = Objects(state, placer, memberships, self._intake.object_changed)
        self._retries = WriteRetries()
        self._isolated = False
        self._capacity_version = self._placement_version = self._flavor_version = -1
        self.profiles = profiles
        self.queues: QueueConfig | None = None
        self.view = View(
            state, self._intake, self._objects, assessor, placer, making_room, attempts, diagnoser
        )
        self._retelling = Retelling(state, self.view, waiting, retells)
        self._objects.listeners.attach(profiles)
        self.configure(profiles, queues)

    @property
    def kinds(self) -> list[type[Object]]:
        """What to watch or read, in the order in which to apply it at the start."""
        wanted = [kind for kind in self.profiles.kinds if kind not in _OWN_KINDS]
        return [*wanted, *_OWN_KINDS]

    @property
    def now(self) -> float:
        return self._clock.now

    # Events

    def set_time(self, now: float) -> None:
        self._clock.now = max(now, self._clock.now)

    def arrivals_ended(self) -> None:
        """No more pods are on their way, so no gang need wait a moment for its other members."""
        self._gangs.complete_at = self._clock.now

    def remember(self, memory: Memory) -> None:
        """Take another engine's `view.memory()` in place of our own. Best given before any pod."""
        self._state.past.remember(memory)

    def apply(self, obj: Object) -> None:
        """An object was added or changed."""
        try:
            if isinstance(obj, Pod):
                self._intake.apply(obj)
            else:
                self._objects.replace(obj, obj)
        except Exception as error:  # one object must not stop the cluster
            self._defect(obj, error)

    def delete(self, obj: Object) -> None:
        try:
            if isinstance(obj, Pod):
                self._intake.delete(obj)
            else:
                self._objects.replace(obj, None)
        except Exception as error:
            self._defect(obj, error)

    def _defect(self, obj: Object, error: Exception) -> None:
        self._outbox.problems.append((obj, "SchedulerError", self._outbox.defect(obj, error)))

    def prepared(self, attempt: int) -> None:
        self._attempts.prepared(attempt)

    def prepare_failed(self, attempt: int, error: PluginError) -> None:
        self._attempts.prepare_failed(attempt, error)

    def consulted(self, attempt: int, answers: Sequence[Advice] | PluginError) -> None:
        self._consulting.answered(attempt, answers)

    def bound(self, bind: Bind) -> None:
        task = self._ledger.tasks.get(bind.pod.metadata.uid)
        if task is not None and task.bind is bind:
            self._attempts.bound(task)

    def bind_failed(self, bind: Bind, message: str) -> None:
        task = self._ledger.tasks.get(bind.pod.metadata.uid)
        if task is not None and task.bind is bind:
            self._attempts.bind_failed(task, message)

    def write_failed(self, action: Write, message: str) -> None:
        if isinstance(action, CreatePod):
            name = action.manifest["metadata"]["name"]
            for gang in [
                each for each in self._memberships.gangs.values() if name in each.creating
            ]:
                self._gangs.placeholders.creation_failed(gang, name, message)
        else:
            self._retries.failed(action, self.now)

    def configure(self, profiles: Profiles, queues: QueueConfig | None) -> None:
        """Take a new configuration whole, or raise InputError and change nothing."""
        ledger = self._ledger
        if ledger.tree is not None and queues is not None and queues is not self.queues:
            moved = self._intake.take_out_moved(ledger.tree.config, queues)
            ledger.tree.reconfigure(queues, ledger.now)
            for task in moved:
                self._intake.put_back(task)
        if profiles is not self.profiles:
            self._objects.listeners.attach(profiles)
        readmit = profiles is not self.profiles or (queues is None) != (ledger.tree is None)
        self.profiles, self.queues = profiles, queues
        self._intake.profiles, self._backlog.settings = profiles, profiles.settings
        self.view.queues = queues
        for profile in profiles.by_name.values():
            profile.sort_nodes(queues.partition.node_sort if queues else None)
        self._placer.configure(profiles)
        if readmit:
            self._readmit()
        if ledger.tree is not None:
            for ask in sorted(ledger.tree.recovered(), key=lambda ask: ask.created):
                self._intake.rebook(ask.owner)
        self._gangs.scheduler_names = tuple(profiles.by_name)
        self._state.running.reset()
        self._state.reservations.reconfigured(from_scratch=readmit)
        self._backlog.wake_all()
        for gang in self._memberships.gangs.values():
            self._memberships.mark(gang)

    def isolate(self) -> None:
        """For a forecast: from now on, nothing outside hears of a decision, or is waited for.

        What is under way succeeds, extenders agree, and users' Reserve hooks are not called.
        """
        self._isolated, self._state.past.learning = True, False
        self._retelling.enabled = False
        for profile in self.profiles.by_name.values():
            profile.reserve = [step for step in profile.reserve if step.trusted]
        self._consulting.reset()
        for job in [job for job in self._backlog.resting if job.stage is Stage.CONSULTING]:
            self._backlog.activate(job)
        for task in list(self._attempts.open):
            if task.bind is not None:
                self.prepared(task.bind.attempt)
        for task in list(self._attempts.open):
            self._attempts.bound(task)
        self._outbox.actions = [each for each in self._outbox.actions if type(each) is not Bind]

    def stop_explaining(self) -> None:
        """Causes get details only in questions, and a lack of room or quota is written nowhere.

        Decisions stay the same.
        """
        self._outbox.explaining = self._retelling.enabled = False

    # Decisions

    def step(self, limit: int = 64) -> list[Action]:
        """Make up to `limit` decisions, and return every action not yet handed over."""
        self._memberships.deciding = True
        self._catch_up()
        self._retelling.look()
        if any(type(action) is CreatePod for action in self._outbox.actions):
            return self._outbox.take()  # so that the gang need not miss its turn
        consults = self.profiles.settings.extenders and not self._isolated
        decider = self._consulting if consults else self._plain
        backlog, decide, marked = self._backlog, decider.decide, self._memberships.marked
        for _ in range(limit):
            if marked:
                self._gangs.review_due()
            job = backlog.pop()
            if job is None:
                break
            decide(job)
            if type(job) is not Task and len(job.pending) > 1:
                break  # a gang is a slice's worth of work
        self._scale_ups.review()
        return self._outbox.take()

    @property
    def ready(self) -> bool:
        """Whether `step` has something to do now."""
        due = self.next_time()
        return bool(
            self._outbox.actions
            or self._memberships.marked
            or self._objects.unlabelled
            or self._backlog.ungated
            or self._backlog.ready
            or self._consulting.due
            or self._outbox.problems
            or self._state.windows.begun
            or (self._ledger.tree is not None and self._is_behind(self._ledger.tree))
            or (due is not None and due <= self.now)
        )

    def _is_behind(self, tree: QueueTree) -> bool:
        return (
            tree.placement_version != self._placement_version
            or tree.flavor_version != self._flavor_version
            or bool(tree.root.max and self._capacity_version != self._ledger.node_version)
        )

    def next_time(self) -> float | None:
        """When there will be something to do even if no event comes."""
        times = (
            self._backlog.next_time(),
            self._gangs.next_time(),
            self._attempts.next_time(),
            self._retries.next_time(),
            self._scale_ups.next_time(),
            self._retelling.next_time(),
            self._state.windows.next_time(),
            self._ledger.tree.next_time() if self._ledger.tree else math.inf,
        )
        return None if (first := min(times)) == math.inf else first

    def uses(self, profiles: Profiles) -> bool:
        """Whether an attempt is still open that may yet call the plugins of replaced profiles."""
        old = set(profiles.by_name.values())
        return any(task.bind and task.bind.profile in old for task in self._attempts.open)

    def take_defects(self) -> list[Exception]:
        """Errors of our own since the last call, for the driver to log."""
        defects = list(self._outbox.defects)
        self._outbox.defects.clear()
        return defects

    def tidy(self) -> None:
        """For a standby, which takes no steps and would otherwise remember every application."""
        self._objects.follow_windows()
        self._backlog.tidy()
        if self._ledger.tree is not None:
            self._ledger.tree.tick(self._clock.now)

    def _catch_up(self) -> None:
        """Do what is due, other than decisions."""
        ledger, tree = self._ledger, self._ledger.tree
        if self._objects.unlabelled:
            self._objects.relabel()
        if ledger.departing:
            ledger.give_up_on_stuck()
        self.tidy()
        self._backlog.wake_due()
        self._attempts.retry_due()
        self._consulting.call_next()
        self._outbox.actions += self._retries.due(ledger, self._backlog)
        if tree is not None and tree.placement_version != self._placement_version:
            self._placement_version = tree.placement_version
            self._backlog.notify(topics.QUEUES)
        ungated, self._backlog.ungated = self._backlog.ungated, {}
        for task in ungated:
            if isinstance(task, Task) and not (task.stage or task.placed or task.leaving):
                self._intake.admit(task)
        self._gangs.review_due()
        if self._state.windows.begun:
            self._making_room.clear_windows()
        if tree is None:
            return
        if self._flavor_version != tree.flavor_version:
            self._flavor_version, self._capacity_version = tree.flavor_version, -1
            ledger.rebill(ledger.tasks.values() if tree.flavor_version else ())
        if self._capacity_version != ledger.node_version:
            self._capacity_version = ledger.node_version
            tree.set_capacity(capacity_of(ledger.cluster, tree.models))
        self._making_room.enforce_maximums()

    def _readmit(self) -> None:
        """Queues came or went, or the plugins changed: put each pod where it now belongs."""
        ledger, intake = self._ledger, self._intake
        self._consulting.reset()
        tasks = sorted(ledger.tasks.values(), key=lambda task: task.pod.created)
        for job in (*self._memberships.gangs.values(), *tasks):
            self._backlog.remove(job)
        if (self.queues is None) != (ledger.tree is None):
            self._state.past.set_tree(self.queues)
            self._capacity_version = self._flavor_version = -1
            for task in tasks:
                task.ask = None
            self._objects.show_namespaces()
        for task in tasks:
            task.profile = intake.profile_for(task.pod)
            if task.profile is None:
                intake.disown(task)
            else:
                intake.put_back(task)
