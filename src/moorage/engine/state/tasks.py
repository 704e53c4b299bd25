"""The engine's records of pods and gangs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

from moorage.cluster.placed import Placed
from moorage.engine.actions import Bind
from moorage.engine.causes import Cause
from moorage.framework.profile import Profile
from moorage.jobs.convention import Membership
from moorage.jobs.model import Disruption, JobSpec
from moorage.objects.pod import Pod
from moorage.queues import Ask


class Stage(Enum):
    """Where in the backlog a job is."""

    ACTIVE = "active"
    BACKOFF = "backoff"
    PARKED = "parked"
    OVER_QUOTA = "over quota"
    GATED = "gated"
    CONSULTING = "waiting for extenders"


class HoldKind(Enum):
    """Why room is kept for a pod. `holds` says who may pass each kind."""

    NOMINATION = "nomination"
    """Pods of lower priority are being evicted for it, as under kube-scheduler."""
    RECLAIM = "reclaim"
    """Pods are being evicted for it by the rules of the queues."""
    SLOT = "slot"
    """Its gang owns the room already. The quota stays good even if the maximum is lowered."""
    RESERVATION = "reservation"
    """It waits for pods to end by themselves, and uses no quota."""


class Hold(NamedTuple):
    """Room kept on a node for a pending pod."""

    kind: HoldKind
    placed: Placed
    until: float = 0.0
    """When a reservation expects to start, if known."""

    @property
    def reservation(self) -> bool:
        return self.kind is HoldKind.RESERVATION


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
        "awaited",
        "errors",
        "failures",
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
        self.failures = 0
        self.errors = 0
        self.retry_at = 0.0
        self.awaited: set[Task] | None = None
        """The pods that must leave before its holds become room."""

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
        "placeholder",
        "pod",
        "profile",
        "role",
        "seen_at",
        "serial",
        "sort_key",
        "told",
    )

    def __init__(self, pod: Pod, profile: Profile | None, now: float, serial: int = 0) -> None:
        super().__init__()
        self.pod = pod
        self.serial = serial
        """Orders pods as they were seen. The columns cannot, since trials shuffle them."""
        self.profile = profile
        """None for another scheduler's pod."""
        self.seen_at = now
        self.sort_key: Any = 0
        self.ask: Ask | None = None
        self.gang: Gang | None = None
        self.role = ""
        self.placeholder = False
        self.placed: Placed | None = None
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
        self.told: tuple[str, str, str] | None = None
        """The reason, message and nominated node that its condition shows."""

    def __repr__(self) -> str:
        return f"<Task {self.pod.key}>"

    @property
    def pending(self) -> Sequence["Task"]:
        return (self,)

    @property
    def want(self) -> "Want":
        return Want((self,))

    @property
    def urgent(self) -> bool:
        return self.barred is not None or (self.hold is not None and bool(self.nominated))

    @property
    def job(self) -> Job:
        """Its gang, or else itself."""
        return self.gang or self

    @property
    def nominated(self) -> str:
        """The node on which pods are making way for it, if any."""
        hold = self.hold
        return hold.placed.node if hold is not None and not hold.reservation else ""

    @property
    def live(self) -> bool:
        """On a node, and staying there."""
        return self.placed is not None and not self.leaving


@dataclass
class Want:
    """Which pods must be placed together."""

    tasks: Sequence[Task]
    count: int = 1
    """How many of them."""
    roles: Mapping[str, int] = field(default_factory=dict)
    """How many of those must have each role."""

    def cheapest(self) -> Sequence[Task]:
        """Enough of the pods to meet the minimum, for asking the quota before planning."""
        if len(self.tasks) == self.count:
            return self.tasks
        left, chosen = dict(self.roles), []
        others = self.count - sum(left.values())
        for task in sorted(self.tasks, key=lambda task: sum(task.pod.requests.values())):
            if left.get(task.role):
                left[task.role] -= 1
            elif others:
                others -= 1
            else:
                continue
            chosen.append(task)
        return chosen


NOTHING = Want((), 0)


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
        self.finished: dict[str, str] = {}
        """The phase of each member that has ended, by UID."""
        self.foreign: dict[str, str] = {}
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
        self.reserved_at = -1
        """The version of the nodes on which its reservation was planned."""
        self.fitting = 0
        """How many members had room when it was last tried."""
        self.status: object = None
        """What its object's status was last worked out from."""

    def __repr__(self) -> str:
        return f"<Gang {self.name}>"

    @property
    def want(self) -> Want:
        return self.wanted

    @property
    def pending(self) -> Sequence[Task]:
        return self.wanted.tasks

    @property
    def urgent(self) -> bool:
        return any(task.urgent for task in self.pending) or any(t.live for t in self.members)

    @property
    def under_way(self) -> bool:
        """Whether it is past starting together."""
        return self.phase in (Phase.STARTED, Phase.POD_BY_POD)

    def stands_with(self, members: Iterable[Task]) -> bool:
        """Whether these members would be enough for it to go on."""
        if self.spec is None or self.phase is Phase.POD_BY_POD:
            return True
        single = self.spec.disruption is Disruption.SINGLE and self.phase is Phase.STARTED
        return single or not self.spec.shortfall(task.role for task in members)[0]


BY_SERIAL = attrgetter("serial")
