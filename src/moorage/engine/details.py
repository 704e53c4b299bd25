"""What a cause adds to "no room" or "over quota": if waiting can help, and why evicting cannot.

Details go into conditions, so they hold no figure that moves as pods come and go.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar

from moorage.objects.errors import printable
from moorage.objects.quantity import format_amount

_MOST_VALUES = 8
_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Detail:
    """`str` words it as a sentence."""

    code: ClassVar[str]
    """Its name for scripts."""


def _amount(resource: str, amount: int) -> str:
    return f"{format_amount(resource, amount)} {resource}"


def _listed(values: tuple[str, ...]) -> str:
    more = f" and {len(values) - _MOST_VALUES} more" if values[_MOST_VALUES:] else ""
    return ", ".join(map(printable, values[:_MOST_VALUES])) + more


def utc(time: float) -> str:
    return datetime.fromtimestamp(min(time, _LAST_TIME), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Misfit(Detail):
    """The job would not fit these nodes even if nothing ran on them."""

    def __str__(self) -> str:
        return f"It can never start on these nodes: {self.why}."

    @property
    def why(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class NoSuchLabel(Misfit):
    key: str
    value: str
    """Empty if any would do."""
    values: tuple[str, ...]
    """Those that nodes have."""
    code = "no_such_label"

    @property
    def why(self) -> str:
        if not self.values:
            return f"none has the label {printable(self.key)}"
        label = printable(f"{self.key}={self.value}")
        return f"none has the label {label}, whose values are {_listed(self.values)}"


@dataclass(frozen=True)
class NoNodeAdmits(Misfit):
    code = "no_node_admits"

    @property
    def why(self) -> str:
        return "none would take it even if it were empty"


@dataclass(frozen=True)
class PodTooLarge(Misfit):
    resource: str
    needed: int
    most: int
    code = "pod_too_large"

    @property
    def why(self) -> str:
        most = format_amount(self.resource, self.most)
        needed = _amount(self.resource, self.needed)
        return f"a pod needs {needed}, and the largest node that it may use has {most}"


@dataclass(frozen=True)
class GangTooLarge(Misfit):
    pods: int
    most: int
    topology: str = ""
    """The node label in which those pods must agree."""
    apart: str = ""
    """The node label in which they must differ, if that is the limit."""
    code = "gang_too_large"

    @property
    def why(self) -> str:
        fit = f"{self.most} of {self.pods} pods"
        fit += f", one to a {printable(self.apart)}" if self.apart else ""
        if self.topology:
            return f"no {printable(self.topology)} is that large; the largest, empty, takes {fit}"
        return f"even empty, they take only {fit}"


@dataclass(frozen=True)
class TotalTooLarge(Misfit):
    resource: str
    most: int
    code = "total_too_large"

    @property
    def why(self) -> str:
        return f"together they have {_amount(self.resource, self.most)}"


@dataclass(frozen=True)
class BesideDaemons(Misfit):
    misfit: Misfit
    code = "beside_daemons"

    @property
    def why(self) -> str:
        return f"less what DaemonSets take, {self.misfit.why}"


@dataclass(frozen=True)
class VolumeOutOfReach(Misfit):
    claim: str
    code = "volume_out_of_reach"

    @property
    def why(self) -> str:
        return f"none that could hold the pod can reach the volume of claim {printable(self.claim)}"


class Shield(Detail):
    """Why the job cannot have the room by evicting."""

    def __str__(self) -> str:
        return f"It cannot evict: {self.why}."

    @property
    def why(self) -> str:
        raise NotImplementedError

    @property
    def of_one(self) -> str:
        """Said of one job that holds the room. Empty if it would be the same for all."""
        return ""


@dataclass(frozen=True)
class MayNotPreempt(Shield):
    code = "may_not_preempt"

    @property
    def why(self) -> str:
        return "its preemptionPolicy is Never"


@dataclass(frozen=True)
class PreemptionOff(Shield):
    code = "preemption_off"

    @property
    def why(self) -> str:
        return "preemption is switched off"


@dataclass(frozen=True)
class AdmittedElsewhere(Shield):
    code = "admitted_elsewhere"

    @property
    def why(self) -> str:
        return "Kueue has admitted it, and preempting is left to Kueue"


@dataclass(frozen=True)
class NoGuarantee(Shield):
    queue: str
    code = "no_guarantee"

    @property
    def why(self) -> str:
        return f"queue {self.queue} has no guarantee of what it needs, so nothing to reclaim"


@dataclass(frozen=True)
class BeyondGuarantee(Shield):
    queue: str
    resource: str
    needed: int
    guarantee: int
    code = "beyond_guarantee"

    def __str__(self) -> str:
        return f"It cannot reclaim: {self.why}."

    @property
    def why(self) -> str:
        needed = _amount(self.resource, self.needed)
        guarantee = format_amount(self.resource, self.guarantee)
        if self.needed > self.guarantee:
            return f"its {needed} exceed the guarantee of {guarantee} of queue {self.queue}"
        return f"{needed} more would take queue {self.queue} past its guarantee of {guarantee}"


@dataclass(frozen=True)
class Fenced(Shield):
    queue: str
    code = "fenced"

    @property
    def why(self) -> str:
        return f"the preemption.policy of queue {self.queue} fences it off from the room"

    @property
    def of_one(self) -> str:
        return "outside the fence"


@dataclass(frozen=True)
class Delayed(Shield):
    seconds: float
    code = "preemption_delay"

    def __str__(self) -> str:
        return f"It may evict once it has waited its preemption.delay of {self.seconds:g} s."

    @property
    def of_one(self) -> str:
        return "may be evicted after the delay"


@dataclass(frozen=True)
class MinRunTime(Shield):
    until: float
    code = "min_run_time"

    def __str__(self) -> str:
        return f"It cannot evict yet: the pods that it could take are {self.of_one}."

    @property
    def of_one(self) -> str:
        return f"protected by a minimum run time until {utc(self.until)}"


@dataclass(frozen=True)
class Guaranteed(Shield):
    code = "guaranteed"

    @property
    def why(self) -> str:
        return "making room would take other queues below their guarantees"

    @property
    def of_one(self) -> str:
        return "within its queue's guarantee"


@dataclass(frozen=True)
class Outranked(Shield):
    priority: int
    code = "outranked"

    @property
    def why(self) -> str:
        return f"its priority of {self.priority} is too low for the pods that hold the room"

    @property
    def of_one(self) -> str:
        return "its priority protects it"


@dataclass(frozen=True)
class Marked(Shield):
    code = "not_preemptible"

    @property
    def why(self) -> str:
        return "the room is held by pods that their jobs mark as not preemptible"

    @property
    def of_one(self) -> str:
        return "marked as not preemptible"


@dataclass(frozen=True)
class OwnQueue(Shield):
    queue: str
    code = "own_queue"

    @property
    def why(self) -> str:
        return f"the room is held by other jobs of its own queue, {self.queue}"

    @property
    def of_one(self) -> str:
        return "in the same queue"


@dataclass(frozen=True)
class OutOfReach(Shield):
    code = "out_of_reach"

    @property
    def why(self) -> str:
        return "the room is held by pods that its queue has no right to evict"

    @property
    def of_one(self) -> str:
        return "its queue, or its scheduler, keeps it from being reclaimed"


@dataclass(frozen=True)
class NoVictimsWillDo(Shield):
    code = "no_victims_will_do"

    @property
    def why(self) -> str:
        return "no set of pods that it may evict would make room for it"


@dataclass(frozen=True)
class StuckPods(Shield):
    code = "stuck_terminating"

    def __str__(self) -> str:
        return "Its room is held by pods that were deleted and have not gone."

    @property
    def of_one(self) -> str:
        return "stuck terminating"


@dataclass(frozen=True)
class Services(Detail):
    code = "held_by_services"

    def __str__(self) -> str:
        return "It needs room that services hold, and those do not end by themselves."


@dataclass(frozen=True)
class ClosedByWindow(Detail):
    until: float
    """When the first of those windows ends."""
    code = "window"

    def __str__(self) -> str:
        until = f", until {utc(self.until)} at least" if self.until < math.inf else ""
        return f"It needs nodes that a window closes to it{until}."


@dataclass(frozen=True)
class MaySplit(Detail):
    code = "may_split"

    def __str__(self) -> str:
        return "It may start on several models or flavours at once, when their quota is free."


@dataclass(frozen=True)
class OnlyDrivers(Detail):
    queue: str
    code = "only_drivers"

    def __str__(self) -> str:
        return (
            "Drivers that all wait for their executors hold that quota, so no executor can start "
            f"and none will end. Queue {self.queue} needs a lower maxapplications."
        )


@dataclass(frozen=True)
class OtherQueue(Detail):
    """The pod is not in the queue that it names."""

    named: str
    queue: str
    why: str
    code = "other_queue"
    MISSING = "there is no such queue"
    BY_APPLICATION = "its application's first pod decides the queue"

    def __str__(self) -> str:
        return f"It names queue {printable(self.named)}, but is in {self.queue}: {self.why}."


@dataclass(frozen=True)
class NoSuchTaskGroup(Detail):
    name: str
    declared: tuple[str, ...]
    code = "no_such_task_group"

    def __str__(self) -> str:
        return (
            f"Its task-group-name, {printable(self.name)}, is none of its gang's task groups "
            f"({_listed(self.declared)}), so it gets none of the room that is kept for them."
        )
