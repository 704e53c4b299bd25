"""What the page is given. Amounts are millicores of cpu, and whole units of everything else.

Times are Unix seconds. This is private to the page, which comes from the same release.
"""

from typing import Literal

from msgspec import Struct

from moorage.explain.effects import JobEffect
from moorage.explain.remedies import Why
from moorage.explain.summary import Summary

Amounts = dict[str, int]
Role = Literal["active", "standby", "shadow", "plan"]
EvictionState = Literal["asked", "refused", "done"]
Unusable = Literal["not_ready", "cordoned", "down"]
"""Why a node takes no new pods. It is `down` in a window that keeps it for nobody."""


class Source(Struct):
    role: Role
    name: str
    """The scheduler's names, or what was planned."""


class Pulse(Struct):
    """The sign of life that the page asks for all the time."""

    time: float
    version: int
    """While this is the page's, the page is up to date."""
    problem: str
    """Why the scheduler's own picture of the cluster may not be."""


class QueueRow(Struct):
    """A queue, or a namespace if there are no queues."""

    path: str
    used: Amounts
    pending: Amounts
    guaranteed: Amounts = {}
    max: Amounts = {}
    depth: int = 0
    leaf: bool = True
    notes: list[str] = []


class Grouping(Struct):
    """A node label."""

    values: list[str]
    of: list[int]
    """For each node, an index into `values`, or -1. Empty if all nodes have the one value."""


class NodeColumns(Struct):
    """Everywhere in the view, a node is named by its index here."""

    names: list[str]
    allocatable: dict[str, list[int]]
    requested: dict[str, list[int]]
    unusable: dict[int, Unusable]
    held: list[int]
    """Those on which pods are making way for another."""
    labels: dict[str, Grouping]


class Wait(Struct, omit_defaults=True):
    """Pods of one job that wait for one cause."""

    pod: str
    """The first of them."""
    pods: int
    cause: Summary
    """As of the last attempt. The forecast, and `why`, have a newer one."""
    why: Why | None = None
    """Only in a file. The live page asks for it."""


class JobRow(Struct, omit_defaults=True):
    """A gang, an application, a workload, or a pod that is part of none."""

    name: str
    """With its namespace, as `plan` and `explain` call it."""
    kind: str
    since: float
    pods: list[str]
    queue: str = ""
    user: str = ""
    owners: list[str] = []
    """The names of its pods' controllers."""
    minimum: int = 0
    """Of a gang."""
    running: int = 0
    leaving: int = 0
    placeholders: int = 0
    used: Amounts = {}
    pending: Amounts = {}
    nodes: list[int] = []
    started: float = 0.0
    deadline: float = 0.0
    """When the last of its running pods reaches its time limit, if all have one."""
    waits: list[Wait] = []
    waiting_since: float = 0.0
    foreign: bool = False
    """None of its pods names this scheduler."""
    reserved: list[int] | None = None
    """The nodes on which room is being kept for it. Empty if only quota is."""
    position: int = 0
    """In the waiting line. Only in a file; the live page has the forecast's."""


class EvictionRow(Struct):
    """Pods of one job that were evicted together."""

    time: float
    job: str
    queue: str
    user: str
    by: str
    """The job that needed the room, if any did."""
    reason: str
    state: EvictionState
    error: str
    """What the API server last said, if it refused."""
    pods: list[str] = []
    nodes: list[str] = []


class Totals(Struct):
    """Of a plan, in pods."""

    placed: int
    pending: int
    evicted: int


class PlanEffects(Struct):
    """With changes, `jobs` has only what would not happen without them."""

    jobs: list[JobEffect]
    totals: Totals
    used: dict[str, Amounts]
    """By queue."""
    totals_without: Totals | None = None
    used_without: dict[str, Amounts] | None = None


class Reload(Struct):
    time: float
    source: str
    problem: str
    """Empty if it was applied."""


class Configuration(Struct):
    profiles: list[str]
    checksum: str
    """Of the queue document, if there is one."""
    warnings: list[str]
    reloads: list[Reload] = []
    """The last of each source, the newest first."""


class Sample(Struct):
    time: float
    used: Amounts
    waiting: int


class NodePod(Struct):
    pod: str
    job: str
    queue: str
    requests: Amounts
    state: Literal["running", "binding", "leaving", "held", "placeholder"]


class NodeDetail(Struct):
    labels: dict[str, str]
    taints: list[str]
    pods: list[NodePod]


class Page(Struct):
    time: float
    source: Source
    capacity: Amounts
    used: Amounts
    has_queues: bool
    queues: list[QueueRow]
    """Parents first."""
    nodes: NodeColumns
    jobs: list[JobRow]
    """All of them, so that the page's search, order and totals are true."""
    configuration: Configuration
    version: int = 0
    evictions: list[EvictionRow] = []
    """The newest first."""
    evicted: int = 0
    """How many pods have been, which may be more than are listed."""
    trend: list[Sample] = []
    node_details: dict[str, NodeDetail] | None = None
    """Only in a file. The live page asks for each."""
    plan: PlanEffects | None = None
