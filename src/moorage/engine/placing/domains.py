"""The sets of nodes in which to try a gang that wants to stay within a rack, a zone or the like."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.state.tasks import Task, Want
from moorage.objects.selectors import meets

# Making room costs far more than looking for it, and so does a try that affinity then fails.
_MAX_COSTLY_TRIES = 32


class Domain(NamedTuple):
    nodes: Mask | None
    """None is all nodes."""
    preferred: bool = False


class Domains:
    """Those of one attempt. `clearing` means that pods may be removed to make room."""

    def __init__(
        self, cluster: Cluster, pipeline: Callable[[Task], Pipeline], want: Want, clearing: bool
    ) -> None:
        self._cluster = cluster
        self._pipeline = pipeline
        self._want = want
        self._clearing = clearing
        self._anchor: int | None = None
        """The row of a member that is placed already."""

    def __iter__(self) -> Iterator[Domain]:
        gang = self._want.tasks[0].gang
        if gang is None or gang.spec is None:
            yield Domain(None)
            return
        spec, rows = gang.spec, self._cluster.table.rows
        live = (task.placed.node for task in gang.members if task.placed and not task.leaving)
        self._anchor = next((rows[name] for name in live if name in rows), None)
        required: Iterable[Mask | None] = [None]
        if spec.root.required_topology:
            required = self._split(spec.root.required_topology, None, self._clearing)
        for outer in required:
            # A preference is not worth extra victims, so the caller must see the plain plan.
            if self._clearing:
                yield Domain(outer)
            if key := spec.root.preferred_topology:
                yield from (Domain(each, True) for each in self._split(key, outer, self._clearing))
            if not self._clearing:
                yield from map(Domain, self._fewest(key, outer) if key else ())
                yield Domain(outer)
            # The first member's node decides for the rest, and its scores know nothing of them.
            if self._anchor is None and (key := _mutual_affinity(self._want.tasks)):
                yield from map(Domain, self._split(key, outer, True))

    def _numbers(self, key: str, outer: Mask | None) -> Ints:
        """Each node's domain. 0 is none."""
        table = self._cluster.table
        values = table.label(key).values[: len(table.names)]
        return np.array(values) if outer is None else np.where(outer, values, 0)

    def _split(self, key: str, outer: Mask | None, costly: bool) -> Iterator[Mask]:
        """The tightest first, or when clearing, those with most room already."""
        domain, want = self._numbers(key, outer), self._want
        if self._anchor is not None:
            if number := domain[self._anchor]:
                yield domain == number
            return
        if not domain.any():
            return
        tasks = largest_first(self._cluster, want.tasks)
        counts = Counter(task.pod.size for task in tasks)
        enough = np.bincount(domain) > 0
        enough[0] = False
        if len(tasks) == want.count or len(counts) == 1:
            for size, task in {task.pod.size: task for task in tasks}.items():
                room = np.bincount(domain, self._slots(task, self._clearing))
                enough &= room >= min(counts[size], want.count)
        numbers = np.flatnonzero(enough)
        usable = self._usable(tasks[0])
        free = np.bincount(domain, self._slots(tasks[0], False) * usable)[numbers]
        # An elastic gang's other members must follow, so a domain that holds them too is better.
        holds_all = (free >= counts[tasks[0].pod.size]) & (not self._clearing)
        unusable = np.bincount(domain, usable)[numbers] == 0
        order = np.lexsort((np.where(holds_all, free, -free), ~holds_all, unusable))
        for number in numbers[order[:_MAX_COSTLY_TRIES] if costly else order]:
            yield domain == number

    def _fewest(self, key: str, outer: Mask | None) -> Iterator[Mask]:
        """When no one domain will do: the roomiest, and the tightest that takes the rest."""
        domain = self._numbers(key, outer)
        if self._anchor is not None or not domain.any():
            return
        tasks = largest_first(self._cluster, self._want.tasks)
        needed = min(self._want.count, sum(task.pod.size == tasks[0].pod.size for task in tasks))
        free = np.bincount(domain, self._slots(tasks[0], False) * self._usable(tasks[0]))
        free[0] = 0
        order = np.argsort(-free, kind="stable")
        whole = int(np.searchsorted(np.cumsum(free[order]), needed))
        if 0 < whole < len(order):
            last = order[free[order] >= needed - free[order[:whole]].sum()][-1]
            yield np.isin(domain, [*order[:whole], last])

    def _usable(self, task: Task) -> Mask:
        diagnosis = self._pipeline(task).diagnose(task.pod, sample=False)
        usable = diagnosis.evictable() & self._clearing
        usable[diagnosis.feasible] = True
        return usable

    def _slots(self, task: Task, empty: bool) -> Ints:
        """At most how many pods of this size each node could take, now or once emptied."""
        nodes = Nodes(self._cluster)
        slots = np.full(len(nodes), 2**20)
        for name, amount in self._pipeline(task).needs(task.pod).items():
            room = nodes.allocatable(name) if empty else np.maximum(nodes.free(name), 0)
            slots = np.minimum(slots, room // amount)
        return slots


def largest_first(cluster: Cluster, tasks: Sequence[Task]) -> list[Task]:
    nodes = Nodes(cluster)
    shares = {
        size: max(
            (
                n / max(float(nodes.allocatable(name).sum(dtype=float)), 1)
                for name, n in size.requests.items()
            ),
            default=0.0,
        )
        for size in {task.pod.size for task in tasks}
    }
    return sorted(tasks, key=lambda task: -shares[task.pod.size])


def _mutual_affinity(tasks: Sequence[Task]) -> str:
    """The node label in which some member must agree with another, if there is one."""
    terms = dict.fromkeys(
        (term.topology_key, term.label_selector.requirements)
        for task in tasks
        if (affinity := task.pod.spec.affinity) and affinity.pod_affinity
        for term in affinity.pod_affinity.required
        if term.label_selector
    )
    for key, requirements in terms if len(tasks) > 1 else ():
        if any(meets(task.pod.metadata.labels, requirements) for task in tasks):
            return key
    return ""
