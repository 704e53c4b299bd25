"""The engine's records of pods and gangs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

from moorage.cluster.placed import Placed
from moorage.engine.actions import Bind
from moorage.engine.causes import Cause
from moorage.framework.profile import Profile
from moorage.jobs.convention import Membership
from moorage.jobs.limits import own_limit
from moorage.jobs.model import INTERRUPTIBLE, Disruption, JobSpec
from moorage.jobs.terms import HIGHEST_PRIORITY, NO_TERMS
from moorage.jobs.wants import Roster, Wanted
from moorage.objects.pod import Pod
from moorage.objects.resources import total_of
from moorage.queues import Ask

NEVER = 1e13
"""Later than any time."""
_NO_ROLES: Mapping[str, int] = {}
# Flink makes a Deployment the controller of its TaskManagers.
_MEANT_TO_STAY = frozenset(
    ("DaemonSet", "Deployment", "Node", "ReplicaSet", "ReplicationController", "StatefulSet")
)


class Stage(Enum):
    """Where in the backlog a job is."""

    ACTIVE = "active"
    BACKOFF = "backoff"
    PARKED = "parked"
    FOLLOWING = "behind a job that is alike"
    OVER_QUOTA = "over quota"
    GATED = "gated"
    CONSULTING = "waiting for extenders"


class HoldKind(Enum):
    """Why room is kept for a pod. `holds` says who may pass each kind."""

    NOMINATION = "nomination"
    """Pods of lower priority are being evicted for it, as under kube-scheduler."""
    RECLAIM = "reclaim"
    """Pods are being evicted for it by the rules of the queues, or moved."""
    SLOT = "slot"
    """Its gang owns the room already. The quota stays good even if the maximum is lowered."""


class Hold(NamedTuple):
    """Room kept on a node for a pending pod."""

    kind: HoldKind
    placed: Placed
    rank: float
    """The highest priority that has to respect it."""


class Phase(Enum):
    """Where in its life a gang is. Only `gangs/phases.py` moves it on."""

    NEW = "new"
    """Not yet reviewed. After a restart it may be in the middle of something."""
    WAITING = "waiting"
    """For its members, for its turn, or for room."""
    BINDING = "binding"
    """We have placed its minimum, and not all of those are bound."""
    STARTED = "started"
    """Its minimum has been bound. It stays started if it loses some of them."""
    POD_BY_POD = "pod by pod"
    """It timed out, and its declaration lets it go on as no gang at all."""


class Job(ABC):
    """What is decided at once: a pod, or the members that a gang needs to start."""

    __slots__ = (
        "alike",
        "awaited",
        "errors",
        "failures",
        "guests",
        "offered",
        "order",
        "retry_at",
        "stage",
        "topics",
    )

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self.order = 0
        """Its place among jobs of one priority."""
        self.offered: Ask | None = None
        """What stands for it in the queue tree."""
        self.topics: Sequence[Hashable] = ()
        """What wakes it while it is parked."""
        self.alike: Hashable = None
        """What the jobs have in common that it waits with."""
        self.failures = 0
        self.errors = 0
        self.retry_at = 0.0
        self.awaited: set[Task] | None = None
        """The pods that must leave before its holds become room."""
        self.guests: Sequence[Task] = ()
        """The pods that started in room or quota reserved for it, and may have to make way."""

    @property
    @abstractmethod
    def title(self) -> str:
        """What messages call it."""

    @property
    def staying_guests(self) -> list["Task"]:
        """Those that it could still evict, now or when they are overdue."""
        staying = (task for task in self.guests if task.live)
        return [task for task in staying if task.interruptible or task.overdue_at < math.inf]

    @property
    def to_come(self) -> Mapping[str, int]:
        """What must be free for its later pods, such as a driver's executors, before it starts."""
        if not isinstance(self, Gang) or self.under_way or not (rest := self.undeclared()):
            return {}
        return {} if self.urgent else rest

    @property
    def gang_name(self) -> str:
        return self.name if isinstance(self, Gang) else ""

    @property
    @abstractmethod
    def pending(self) -> Sequence["Task"]:
        """The pods that it would place."""

    @property
    @abstractmethod
    def want(self) -> "Want": ...

    @property
    @abstractmethod
    def urgent(self) -> bool:
        """Whether it goes before all others, because room has already been spent on it."""

    @property
    @abstractmethod
    def incomplete(self) -> bool:
        """Whether its gang has members on nodes, and too few of them without these pods."""


class Task(Job):
    """A pod that has not finished, whoever schedules it. Outside a waiting gang, it is a job."""

    __slots__ = (
        "ask",
        "attempts",
        "barred",
        "bind",
        "bound",
        "cause",
        "gang",
        "hold",
        "leaving",
        "placed",
        "placed_at",
        "placeholder",
        "pod",
        "priority",
        "profile",
        "role",
        "seen_at",
        "serial",
        "sort_key",
        "terms",
        "told",
        "written",
    )

    def __init__(self, pod: Pod, profile: Profile | None, now: float, serial: int = 0) -> None:
        super().__init__()
        self.pod = pod
        """As `terms` amend it."""
        self.written = pod
        self.terms = NO_TERMS
        self.serial = serial
        """Orders pods as they were seen. The columns cannot, since trials shuffle them."""
        self.profile = profile
        """None for another scheduler's pod."""
        self.priority = pod.spec.priority or 0
        self.seen_at = now
        self.sort_key: Any = 0
        self.ask: Ask | None = None
        self.gang: Gang | None = None
        self.role = ""
        self.placeholder = False
        self.placed: Placed | None = None
        self.placed_at = now
        self.hold: Hold | None = None
        self.bind: Bind | None = None
        """Set from the choice of a node until the binding is known to have worked or failed."""
        self.bound = False
        self.leaving = False
        """Terminating, or told to."""
        self.attempts = 0
        self.barred: Cause | None = None
        """Why it cannot be tried at all."""
        self.cause: Cause | None = None
        """Why it waits, as of its last attempt."""
        self.told: tuple[str, Hashable, str] | None = None
        """The reason, the gist of the message, and the nominated node that its condition shows."""

    def __repr__(self) -> str:
        return f"<Task {self.pod.key}>"

    @property
    def title(self) -> str:
        return self.pod.key

    @property
    def pending(self) -> Sequence["Task"]:
        return (self,)

    @property
    def want(self) -> "Want":
        gang = self.gang
        if gang is None or gang.spec is None or not gang.spec.has_topology:
            return Wanted((self,), 1, _NO_ROLES)
        return gang.roster(gang.spec, ()).to_add(self)

    @property
    def urgent(self) -> bool:
        if self.barred is not None or self.hold is not None or self.incomplete:
            return True
        if (gang := self.gang) is None or self.attempts or not (gang.adopted and gang.under_way):
            return False
        # We may have stopped while its placeholder was making way for it.
        return any(slot.leaving for slot in gang.slots.get(self.role, ()))

    @property
    def incomplete(self) -> bool:
        gang = self.gang
        if gang is None or gang.spec is None or self.role not in gang.spec.placeholders:
            return False
        slots = gang.slots.get(self.role, ())
        if not (gang.under_way and gang.rigid) or any(slot.live for slot in slots):
            return False
        housed = [task for task in gang.members if task.live or task.hold]
        fellows = sum(task.role == self.role for task in housed)
        wanted = fellows < gang.spec.paths[self.role][-1].min_members
        return bool(housed) and wanted and not gang.stands_with(housed)

    @property
    def interruptible(self) -> bool:
        """Whether it may be moved, or run in reserved room until that is needed."""
        said = self.pod.metadata.annotations.get(INTERRUPTIBLE)
        if said is None and self.ask is not None:
            return self.ask.application.queue.properties.interruptible and not self.protected
        return said is not None and said.strip().lower() == "true"

    @property
    def charges(self) -> Mapping[str, int]:
        return self.ask.resources if self.ask else {**self.pod.requests, "pods": 1}

    @property
    def protected(self) -> bool:
        terms = self.ask.terms if self.ask else self.terms
        return terms is not NO_TERMS and terms.protects(self.pod)

    @property
    def victim_priority(self) -> int:
        """A pod that its job marks as not to be evicted is above all but the critical ones."""
        return max(self.priority, HIGHEST_PRIORITY + 1) if self.protected else self.priority

    @property
    def is_service(self) -> bool:
        """Whether it is meant to run for ever, so that nobody waits for its end."""
        controller = self.pod.controller
        return controller is not None and controller.kind in _MEANT_TO_STAY

    @property
    def started(self) -> float:
        time = self.pod.status.start_time
        return time.timestamp() if time else NEVER

    @property
    def since(self) -> float:
        """When it got its node, or started there if that was before we saw it."""
        return min(self.started, self.placed_at)

    @property
    def limit(self) -> float:
        """The seconds that it may run: as it or its job says, or else by its queue's default."""
        limit = self._stated_limit
        if limit < math.inf or self.ask is None:
            return limit
        default = self.ask.application.queue.properties.default_time_limit
        return (
            default if default < math.inf and not (self.is_service or self.protected) else math.inf
        )

    @property
    def _stated_limit(self) -> float:
        own, of_job = own_limit(self.pod), self.terms.limit
        return own if of_job is None else min(own, max(of_job, 0))

    @property
    def grace(self) -> float:
        return min(self.pod.spec.termination_grace_period_seconds, NEVER)

    @property
    def lasts(self) -> float:
        """The longest that it can stay on a node."""
        return self.limit + self.grace

    @property
    def stops_at(self) -> float:
        """When its limit is up, now that it is on a node. Its grace period begins then."""
        return min(self.since + self.limit, self.terms.deadline or math.inf)

    @property
    def overdue_at(self) -> float:
        """When it outruns its queue's default limit, at which nothing else would stop it."""
        return self.stops_at if self._stated_limit == math.inf else math.inf

    @property
    def job(self) -> Job:
        """Its gang, or else itself."""
        return self.gang or self

    @property
    def nominated(self) -> str:
        """The node on which pods are making way for it, if any."""
        return self.hold.placed.node if self.hold is not None else ""

    @property
    def live(self) -> bool:
        """On a node, and staying there."""
        return self.placed is not None and not self.leaving


Want = Wanted[Task]
NOTHING: Want = Wanted((), 0)


class Ended(NamedTuple):
    """A member that has finished."""

    phase: str
    role: str
    pod: Pod


class Gang(Job):
    """Pods that start together. As a job, it is the members that it still needs."""

    def __init__(self, ref: Membership, adopted: bool) -> None:
        super().__init__()
        self.ref = ref
        self.name = ref.key
        self.adopted = adopted
        """It was there before we began to decide."""
        self.phase = Phase.NEW
        self.spec: JobSpec | None = None
        self.members: dict[Task, None] = {}
        """Placeholders too."""
        self.finished: dict[str, Ended] = {}
        """By UID."""
        self.foreign: dict[str, Ended] = {}
        """The same for pods of other schedulers. Their group's status is not ours to write."""
        self.had_pods = False
        """Some pod of ours has belonged to it."""
        self.lost_member = False
        """A placed member was deleted, rather than finishing."""
        self.changed_at = 0.0
        """When a member last came or went."""
        self.wanted = NOTHING
        self.since: float | None = None
        """When its timeout began to run."""
        self.slots: dict[str, dict[Task, None]] = {}
        """Its placeholders, by role."""
        self.creating: dict[str, tuple[str, float]] = {}
        """The placeholders asked for and not yet seen: by name, the role and when to give up."""
        self.problem = ""
        """Why its placeholders could not be created."""
        self.status: Container[Hashable] = ()
        """What its objects' statuses were last worked out from."""

    def __repr__(self) -> str:
        return f"<Gang {self.name}>"

    @property
    def title(self) -> str:
        return f"gang {self.name}"

    @property
    def want(self) -> Want:
        return self.wanted

    @property
    def pending(self) -> Sequence[Task]:
        return self.wanted.tasks

    @property
    def urgent(self) -> bool:
        return any(task.urgent for task in self.pending) or self.incomplete

    @property
    def incomplete(self) -> bool:
        live = [task for task in self.members if task.live]
        if self.spec is not None and self.spec.between_stages:
            return False
        return bool(live and not self.stands_with(live))

    @property
    def under_way(self) -> bool:
        """Whether it is past starting together."""
        return self.phase in (Phase.STARTED, Phase.POD_BY_POD)

    @property
    def succeeded(self) -> list[Ended]:
        """These have done their part, and count towards the minimum.

        Those of an earlier run do not, if this run has enough pods of its own.
        """
        done = {uid: each for uid, each in self.finished.items() if each.phase == "Succeeded"}
        if done and self.spec and (earlier := self.earlier_run(self.spec)):
            own = [each for uid, each in done.items() if uid not in earlier]
            if self.spec.stands_with([each.role for each in own] + [t.role for t in self.members]):
                return own
        return list(done.values())

    @property
    def counted(self) -> list[Ended]:
        """Those that count towards the minimum without being members.

        A workload may leave some of its pods, such as a launcher, to another scheduler.
        """
        theirs = self.foreign.values() if self.ref.convention.derived else ()
        return [*self.succeeded, *(each for each in theirs if each.phase != "Failed")]

    def earlier_run(self, spec: JobSpec) -> set[str]:
        """The UIDs of a whole gang that succeeded, older than its members and of other owners."""
        if len(self.finished) < spec.min_members or not self.members:
            return set()
        owners = {owner.uid for task in self.members if (owner := task.pod.controller)}
        first = min(task.pod.created for task in self.members)
        found = {
            uid: role
            for uid, (phase, role, pod) in self.finished.items()
            if phase == "Succeeded" and pod.created < first
            if not (pod.controller and pod.controller.uid in owners)
        }
        return set(found) if spec.stands_with(found.values()) else set()

    @property
    def rigid(self) -> bool:
        """Whether members that it cannot spare take others with them."""
        if self.spec is None or self.phase is Phase.POD_BY_POD:
            return False
        return self.spec.disruption is Disruption.ALL or self.phase is not Phase.STARTED

    def undeclared(self, members: Iterable[Task] | None = None) -> dict[str, int]:
        """What its declared total has beyond the requests of these members, or of all."""
        if self.spec is None or self.spec.placeholders or not self.spec.total:
            return {}
        pods = [
            task.pod for task in (self.members if members is None else members) if not task.leaving
        ]
        have = total_of(pod.requests for pod in [*pods, *(each.pod for each in self.counted)])
        rest = ((name, total - have.get(name, 0)) for name, total in self.spec.total.items())
        return {name: amount for name, amount in rest if amount > 0 and name != "pods"}

    def roster(self, spec: JobSpec, pending: Sequence[Task]) -> Roster[Task]:
        live = [(t.role, t.placed.node) for t in self.members if t.placed and not t.leaving]
        return Roster(spec, live + [(each.role, "") for each in self.counted], pending)

    def stands_with(self, members: Iterable[Task]) -> bool:
        """Whether these members would be enough for it to go on."""
        return self.spec is None or not self.rigid or self.spec.stands_with(self._roles(members))

    def stranded(self, members: Sequence[Task]) -> list[Task]:
        """Those of these that would be of no use if it had no others."""
        if self.spec is None or not self.rigid:
            return []
        fallen = {each.name for each in self.spec.fallen(self._roles(members))}
        if "" in fallen:
            return list(members)
        paths = self.spec.paths
        return [t for t in members if any(each.name in fallen for each in paths.get(t.role, ()))]

    def _roles(self, members: Iterable[Task]) -> list[str]:
        return [task.role for task in members] + [each.role for each in self.counted]


BY_SERIAL = attrgetter("serial")


def priority_of(tasks: Sequence[Task]) -> int:
    """Pods that go together have the lowest of their priorities."""
    return tasks[0].priority if len(tasks) == 1 else min(task.priority for task in tasks)


def may_preempt(tasks: Sequence[Task]) -> bool:
    return all(task.pod.spec.preemption_policy != "Never" for task in tasks)
