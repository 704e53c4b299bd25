"""Why a pod waits. Causes are values, collected while deciding and worded only when shown.

To add one, define it here and hand it to `Outbox.tell`. The pod's condition, `plan`, `explain`
and the dashboard all take its kind, outlook, reason and wording from its class.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from moorage.engine.details import Detail, GangTooLarge, MaySplit, Misfit
from moorage.objects.quantity import format_amount
from moorage.queues import Blocked, Rejected

Kind = Literal[
    "gate", "acl", "placement", "quota", "order", "gang", "nodes", "numa", "volume", "devices",
    "preemption", "error",
]  # fmt: skip

Outlook = Literal["never", "not_yet", "not_its_turn"]
"""`never`: it would not start on this cluster emptied, so somebody has to change something.
`not_yet`: it lacks something that may come. `not_its_turn`: what it needs is there, for others."""

# The reasons of the PodScheduled condition. Autoscalers add nodes for the first alone.
UNSCHEDULABLE = "Unschedulable"
QUOTA_EXCEEDED = "QuotaExceeded"
WAITING_FOR_GANG = "WaitingForGang"
NO_QUEUE = "ApplicationRejected"
SCHEDULER_ERROR = "SchedulerError"

_ANOTHER = "another job"


class Cause(ABC):
    """`str` words it."""

    kind: Kind
    outlook: Outlook = "not_yet"
    details: Sequence[Detail] = ()
    reason = ""
    """For the pod's condition. A cause that will soon pass has none, and is not written."""
    plugins: tuple[str, ...] = ()
    """Those that turned the pod down."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def message(self) -> str:
        """For the pod's condition."""
        return str(self)

    @property
    def gist(self) -> Hashable:
        """A pod's condition is written again only when this changes."""
        return self.message


@dataclass
class Assessed(Cause):
    """A cause that an assessment gives, and to which `diagnosing` adds details."""

    details: Sequence[Detail] = field(default=(), kw_only=True)

    def _set_outlook(self, never: bool = False, in_line: bool = False) -> None:
        never = never or any(isinstance(each, Misfit) for each in self.details)
        self.outlook = "never" if never else "not_its_turn" if in_line else "not_yet"

    def _with_details(self, text: str) -> str:
        return (
            " ".join([text.removesuffix(".") + ".", *map(str, self.details)])
            if self.details
            else text
        )


class Untried(Cause):
    kind, outlook = "order", "not_its_turn"

    def __str__(self) -> str:
        return "it has not been tried yet"


class InLine(Cause):
    kind, outlook = "order", "not_its_turn"

    def __str__(self) -> str:
        return "nothing stops it but the jobs ahead of it in the queue"


@dataclass
class Gated(Cause):
    plugins: tuple[str, ...] = field()
    said: str
    kind = "gate"

    def __str__(self) -> str:
        return self.said


@dataclass
class NoQueue(Cause):
    rejected: Rejected
    reason, outlook = NO_QUEUE, "never"

    def __post_init__(self) -> None:
        self.kind = "acl" if self.rejected.denied else "placement"

    def __str__(self) -> str:
        return str(self.rejected)


@dataclass
class OverQuota(Assessed):
    blocked: Blocked
    reason = QUOTA_EXCEEDED

    def __post_init__(self) -> None:
        self.kind = "order" if self.blocked.kind == "order" else "quota"
        self._set_outlook(
            self.blocked.never and MaySplit() not in self.details, self.kind == "order"
        )

    def __str__(self) -> str:
        return self._with_details(self.blocked.message)


@dataclass
class QuotaReserved(Assessed):
    holder: str
    kind, reason = "order", QUOTA_EXCEEDED

    def __post_init__(self) -> None:
        self._set_outlook(in_line=True)

    def __str__(self) -> str:
        return self._with_details(f"the quota that it needs is reserved for {self.holder}")


@dataclass
class UnusableGang(Cause):
    """Its declaration is missing or wrong, or its placeholders cannot be created."""

    problem: str
    outlook: Outlook = "not_yet"
    kind, reason = "gang", WAITING_FOR_GANG

    def __str__(self) -> str:
        return self.problem


@dataclass
class Unsupported(Cause):
    """A hard constraint on the pod that we do not model."""

    problem: str
    kind, outlook, reason = "gate", "never", "Unsupported"

    def __str__(self) -> str:
        return self.problem


@dataclass
class Gathering(Cause):
    gang: str
    kind = "gang"

    def __str__(self) -> str:
        return f"waiting for the rest of gang {self.gang}"


@dataclass
class TooFewMembers(Cause):
    gang: str
    present: int
    minimum: int
    kind, reason = "gang", WAITING_FOR_GANG

    def __str__(self) -> str:
        return f"gang {self.gang} has {self.present} of the {self.minimum} pods that it needs"


@dataclass
class SpareMember(Cause):
    gang: str
    kind = "gang"

    def __str__(self) -> str:
        return f"waiting for gang {self.gang} to start"


@dataclass
class TimedOut(Cause):
    gang: str
    seconds: float
    kind = "gang"

    def __str__(self) -> str:
        return f"gang {self.gang} was not complete within {self.seconds:g} s"


@dataclass
class MakingWay(Cause):
    node: str
    kind = "preemption"

    def __str__(self) -> str:
        return f"it has room on {self.node} as soon as the pods in its way have left"


@dataclass
class Tally:
    """How many nodes were ruled out for each reason, in kube-scheduler's words."""

    nodes: int
    reasons: Mapping[str, int]
    whole: str = ""
    """The reason that ruled out all of them before any was looked at."""

    def __str__(self) -> str:
        if not self.nodes:
            return "no nodes available to schedule pods"
        # Sorted as text, so "10 ..." comes before "2 ...", as people's alerts and tests expect.
        parts = sorted(f"{count} {reason}" for reason, count in self.reasons.items() if count)
        said = self.whole or ", ".join(parts)
        return f"0/{self.nodes} nodes are available:" + (f" {said}." if said else "")


def shortage(resource: str) -> str:
    return "Too many pods" if resource == "pods" else f"Insufficient {resource}"


class Note(NamedTuple):
    """What a PostFilter plugin, or preemption, adds to a tally."""

    text: str
    routine: bool = True
    """kube-scheduler says the same of nearly every pod."""


@dataclass
class NoRoom(Assessed):
    tally: Tally
    """For the first pod that found no node."""
    plugins: tuple[str, ...] = ()
    gang: str = ""
    count: int = 1
    """How many pods must start together."""
    topology: str = ""
    """The node label, if there are nodes for the pod but not where its gang must be."""
    notes: Sequence[Note] = ()
    quota: Blocked | None = None
    """The bound that it would pass if it and the pods ahead of it were all given nodes."""
    reserved_for: str = ""
    """Who has reserved the room that it could otherwise have."""
    total: tuple[str, int] | None = None
    """If only its declared total is short: of what, and how much that is."""
    fitting: int = 0
    """How many of its pods have room together, if some do and the slots tell."""
    plain: bool = False
    """It is in no gang and there are no queues, so its condition is exactly kube-scheduler's."""

    def __post_init__(self) -> None:
        self.kind = (
            "order"
            if self.reserved_for
            else "gang"
            if self.gang and (self.count > 1 or self.total)
            else "nodes"
        )
        self.reason = QUOTA_EXCEEDED if self.quota else UNSCHEDULABLE
        self._set_outlook(in_line=bool(self.reserved_for))

    def __str__(self) -> str:
        return self._with_quota(self._lack([note for note in self.notes if not note.routine]))

    @property
    def _needs(self) -> str:
        pods = f"{self.count} pods at once" if self.count > 1 else "1 pod"
        return f"gang {self.gang} needs {pods}: " if self.gang else ""

    def _lack(self, notes: Sequence[Note]) -> str:
        if self.total and not self.reserved_for:
            amount = f"{format_amount(*self.total)} {self.total[0]}"
            return f"gang {self.gang} waits until its minResources of {amount} is free"
        if self.gang and any(isinstance(d, GangTooLarge) and d.topology for d in self.details):
            return self._needs.removesuffix(": ")  # what the nodes have free is beside the point
        if self.reserved_for:
            return (
                f"{self._needs}there is room for it, but that is reserved for {self.reserved_for}."
            )
        text = f"no one {self.topology} has room" if self.topology else str(self.tally)
        if self.fitting and self.topology:
            text += f" for more than {self.fitting}"
        elif self.fitting:
            text = f"there is room for {self.fitting}, and then {text}"
        return self._needs + text + (" " + ", ".join(note.text for note in notes) if notes else "")

    def _with_quota(self, text: str) -> str:
        text = self._with_details(text)
        if self.quota is None:
            return text
        return f"{text.removesuffix('.')}. With the pods ahead of it, it is {self.quota.message}"

    def of_gang(self, name: str) -> "NoRoom":
        """The same, for a gang that is alike."""
        return self if name == self.gang else replace(self, gang=name)

    @property
    def message(self) -> str:
        if self.plain:
            return self._lack(self.notes)
        if self.quota is None or self.outlook == "never":
            return str(self)
        # Most of a long backlog is told this, so it leaves out all that changes on the nodes.
        return replace(self, details=())._with_quota(f"{self._needs}it has no room")

    @property
    def gist(self) -> Hashable:
        """On a busy cluster the counts change all the time, and a gang has many pods to tell."""
        if self.reserved_for not in ("", _ANOTHER):  # and reservations pass from job to job
            return replace(self, reserved_for=_ANOTHER).gist
        if self.plain:
            return self.message
        tally = self.tally
        reasons = {reason: 1 for reason, count in tally.reasons.items() if count}
        tally = Tally(min(tally.nodes, 1), reasons, tally.whole)
        return replace(self, tally=tally, fitting=0).message


@dataclass
class Refusal(Cause):
    """A node was found, and then a plugin's Reserve or Permit hook said no."""

    plugins: tuple[str, ...] = field()
    said: str
    kind, reason = "nodes", UNSCHEDULABLE

    def __str__(self) -> str:
        return self.said


@dataclass
class Failure(Cause):
    """A plugin, a write or Moorage itself went wrong."""

    error: str
    kind, reason = "error", SCHEDULER_ERROR

    def __str__(self) -> str:
        return self.error
