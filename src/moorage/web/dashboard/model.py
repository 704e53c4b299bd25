"""What the page is given. Amounts are millicores of cpu, and whole units of everything else.

Times are Unix seconds. This is private to the page, which comes from the same release.
"""

from typing import Literal

from msgspec import Struct

from moorage.explain.remedies import Why
from moorage.explain.summary import Summary

Amounts = dict[str, int]
Role = Literal["active", "standby", "shadow", "plan"]


class Source(Struct):
    role: Role
    name: str
    """The scheduler's names, or what was planned."""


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
    """For each node, an index into `values`, where the empty value stands for none."""


class NodeColumns(Struct):
    """Everywhere in the view, a node is named by its index here."""

    names: list[str]
    allocatable: dict[str, list[int]]
    requested: dict[str, list[int]]
    cordoned: list[int]
    held: list[int]
    labels: dict[str, Grouping]


class JobRow(Struct):
    """A gang, an application, a workload, or a pod that is part of none."""

    name: str
    namespace: str
    kind: str
    queue: str
    user: str
    since: float
    minimum: int
    """Of a gang; otherwise 0."""
    running: int = 0
    waiting: int = 0
    placeholders: int = 0
    used: Amounts = {}
    pending: Amounts = {}
    nodes: list[int] = []
    """Some, if there are very many."""
    pod: str = ""
    """The first that waits, or else any."""
    waiting_since: float = 0.0
    cause: Summary | None = None
    """As of that pod's last attempt."""
    why: Why | None = None
    """Only in a file. The live page asks for it."""


class EvictionRow(Struct):
    time: float
    pod: str
    node: str
    by: str
    """Empty if nobody took its place."""
    reason: str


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
    """Those that wait, the longest first, and then the newest of the others."""
    job_count: int
    waiting_jobs: int
    waiting_pods: int
    configuration: Configuration
    preemptions: list[EvictionRow] = []
    """The newest first."""
    preempted: int = 0
    trend: list[Sample] = []
    node_details: dict[str, NodeDetail] | None = None
    """Only in a file. The live page asks for each."""
