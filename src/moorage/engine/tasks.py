"""The engine's records of pods and gangs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from moorage.cluster.placed import Placed
from moorage.engine.actions import Bind
from moorage.framework.profile import Profile
from moorage.objects.pod import Pod
from moorage.queues import Ask, Blocked, GangRef, GangSpec


class Stage(Enum):
    """Where in the backlog a unit is."""

    ACTIVE = "active"
    BACKOFF = "backoff"
    PARKED = "parked"
    OVER_QUOTA = "over quota"
    GATED = "gated"


WaitKind = Literal["gate", "rejected", "quota", "gang", "nodes", "error"]


class Waiting(NamedTuple):
    """Why a pod is pending, as of its last attempt."""

    kind: WaitKind
    message: str
    blocked: Blocked | None = None
    """For `quota`, the bound that stops it. For `nodes`, one that more nodes would meet."""
    plugins: tuple[str, ...] = ()
    """For `nodes`, the plugins that ruled some out."""


class Hold(NamedTuple):
    """Room kept on a node for a pending pod."""

    placed: Placed
    rank: float
    """Pods of a higher priority than this do not see the hold."""
    reservation: bool
    """It waits for pods to end by themselves, not for victims, and it uses no quota."""
    until: float = 0.0
    """When a reservation expects to start, if known. Pods sure to end by then may backfill."""
    inherited: bool = False
    """Its quota came from a placeholder, and stays good even if the maximum has been lowered."""


class Unit(ABC):
    """What is decided at once: a pod, or the members that a gang needs to start."""

    __slots__ = (
        "awaited",
        "errors",
        "failures",
        "offered",
        "order",
        "retry_at",
        "stage",
        "ticket",
        "topics",
    )

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self.ticket = 0
        """Heap entries with another ticket are dead."""
        self.order = 0
        self.offered: Ask | None = None
        self.topics: Sequence[Hashable] = ()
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
    def urgent(self) -> bool:
        """Whether it goes before all others, because room has already been spent on it."""


class Task(Unit):
    """A pod that has not finished, whoever schedules it."""

    __slots__ = (
        "ask",
        "attempts",
        "bind",
        "bound",
        "gang",
        "hold",
        "leaving",
        "placed",
        "pod",
        "profile",
        "role",
        "seen_at",
        "sort_key",
        "told",
        "verdict",
        "waiting",
    )

    def __init__(self, pod: Pod, profile: Profile | None, now: float) -> None:
        super().__init__()
        self.pod = pod
        self.profile = profile
        """None for another scheduler's pod."""
        self.seen_at = now
        self.sort_key: Any = 0
        self.ask: Ask | None = None
        self.gang: Gang | None = None
        self.role = ""
        self.placed: Placed | None = None
        self.hold: Hold | None = None
        self.bind: Bind | None = None
        """Set from the choice of a node until the binding is known to have worked or failed."""
        self.bound = False
        self.leaving = False
        """Terminating, or told to."""
        self.attempts = 0
        self.verdict: Waiting | None = None
        """Why it cannot be tried at all."""
        self.waiting: Waiting | None = None
        self.told: tuple[str, str, str] | None = None

    def __repr__(self) -> str:
        return f"<Task {self.pod.key}>"

    @property
    def pending(self) -> Sequence["Task"]:
        return (self,)

    @property
    def urgent(self) -> bool:
        return self.verdict is not None or (self.hold is not None and bool(self.nominated))

    @property
    def unit(self) -> Unit:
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


class Gang(Unit):
    def __init__(self, ref: GangRef, adopted: bool) -> None:
        super().__init__()
        self.ref = ref
        self.adopted = adopted
        """It was there before we began, so an earlier scheduler may have been starting it."""
        self.reviewed = False
        self.spec: GangSpec | None = None
        self.members: dict[Task, None] = {}
        """Placeholders too."""
        self.finished: dict[str, str] = {}
        """The phase of each member that has ended, by UID."""
        self.foreign: dict[str, str] = {}
        """The same for pods of other schedulers. Their group's status is not ours to write."""
        self.slots: dict[str, dict[Task, None]] = {}
        """Its placeholders, by role."""
        self.problem = ""
        """Why its placeholders could not be created."""
        self.broken = False
        """A placed member was deleted, rather than finishing."""
        self.want = Want((), 0)
        self.changed_at = 0.0
        """When a member last came or went."""
        self.review_at: float | None = None
        self.since: float | None = None
        """When its timeout began to run."""
        self.started = False
        """Its minimum has been bound."""
        self.half_bound = False
        """We know that any members on nodes are part of a start that was never completed."""
        self.had_pods = False
        """Some pod of ours has belonged to it."""
        self.loose = False
        """A Soft gang that timed out, and goes on pod by pod."""
        self.creating: dict[str, tuple[str, float]] = {}
        """The placeholders asked for and not yet seen: by name, the role and when to give up."""
        self.reserved_at = -1
        """The version of the nodes on which its reservation was planned."""
        self.fitting = 0
        """How many members had room when it was last tried."""
        self.status: object = None

    def __repr__(self) -> str:
        return f"<Gang {self.name}>"

    @property
    def name(self) -> str:
        return "/".join(filter(None, self.ref.key[1:]))

    @property
    def pending(self) -> Sequence[Task]:
        return self.want.tasks

    @property
    def urgent(self) -> bool:
        return any(task.urgent for task in self.pending) or any(t.live for t in self.members)
