"""The pods that have room, as arrays: what victims are chosen from and waited for."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import BY_SERIAL, NEVER, Gang, Job, Task
from moorage.jobs.dependents import depends_on, known_as
from moorage.objects.resource_claims import DeviceClass
from moorage.objects.size import accelerators
from moorage.queues import Queue

# The rows of `Running.numbers`.
STATE, NODE, LEAF, UNIT, BUDGET, SERIAL = range(6)
# The rows of `Running.facts`. The pod's requests follow them.
PRIORITY, STARTED, ENDS, PROTECTED, OPTED_OUT, STAYS, MOVABLE, IN_GROUP, AMOUNT = range(9)
DAEMON, REQUESTS = range(9, 11)
# The states. A stuck pod was deleted long ago; held room has `PRIORITY` as the rank of its hold.
EMPTY, STAYING, DEPARTING, STUCK, HELD = range(5)
CPU_AMOUNT = 1e-7
"""What a millicore counts for in `AMOUNT`, for a pod with no accelerators."""

_SPARE_NUMBERS = 4096


@dataclass(frozen=True)
class Reach:
    """The pods that a job may count as gone."""

    priority: float = -math.inf
    """Any pod up to this priority."""
    by_leaf: Mapping[tuple[Queue, bool], float] = field(default_factory=dict)
    """The same by leaf and by whether the pod has accelerators, once its minimum run time is up."""
    ending: bool = False
    """Any pod that will end by itself."""
    movable: bool = False


class Running:
    """Follows the committed changes. It is built when first needed, and each pod has an index."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.generation = 0
        """Changes whenever it is built afresh, and all numbers with it."""
        self.on_node_changed: Callable[[str], None] = lambda node: None
        self._clear()

    def _clear(self) -> None:
        self.resources = list(self._ledger.cluster.table.requested)
        self.numbers: Ints = np.zeros((SERIAL + 1, 64), np.int64)
        self.facts: Floats = np.zeros((REQUESTS + len(self.resources), 64))
        self.tasks: list[Any] = []
        self.index: dict[Task, int] = {}
        self._unused: list[int] = []
        self._on: dict[str, dict[int, None]] = {}
        self._node_names: list[str] = []
        self._node_numbers: dict[str, int] = {}
        self._node_rows: Ints = np.zeros(0, np.int64)
        self._layout = -1
        self._leaves: dict[Queue, int] = {}
        self._names: dict[Task, tuple[list[str], list[str]]] = {}
        self._known_as: dict[str, Task] = {}
        self._dependents: dict[str, dict[Task, None]] = {}
        self._gangs: dict[Task, Gang] = {}
        self._rows: Ints | None = None

    def reset(self) -> None:
        self._ledger.changes.kept = False

    def refresh(self) -> None:
        """Never inside a trial."""
        ledger = self._ledger
        changes, table = ledger.changes, ledger.cluster.table
        # Nodes and dynamic queues come and go, and their numbers are not used again.
        live = len(table.names) + (len(ledger.tree.queues) if ledger.tree else 0)
        stale = len(self._node_names) + len(self._leaves) > 2 * live + _SPARE_NUMBERS
        if stale or not changes.kept or len(self.resources) != len(table.requested):
            self._clear()
            self.generation += 1
            changes.kept = True
            changes.tasks = dict.fromkeys(t for t in ledger.tasks.values() if t.placed or t.hold)
        if changes.tasks:
            gangs = {
                gang: None for t in changes.tasks for gang in (t.gang, self._gangs.get(t)) if gang
            }
            for task in changes.tasks:
                self._update(task)
            for gang in gangs:
                self.regroup(gang)
            changes.tasks, self._rows = {}, None
        if self._layout != table.layout or len(self._node_rows) != len(self._node_names):
            self._layout, self._rows = table.layout, None
            self._node_rows = np.array([table.rows.get(n, -1) for n in self._node_names], np.int64)

    def regroup(self, gang: Gang) -> None:
        """The members that cannot go without all the others are one unit."""
        members = [task for task in gang.members if task.live and task in self.index]
        spared: dict[str, bool] = {}
        first = None
        for task in members:
            if task.role not in spared:
                spared[task.role] = gang.stands_with(each for each in members if each is not task)
            unit = index = self.index[task]
            if not spared[task.role]:
                unit = first = index if first is None else first
            self.numbers[UNIT, index] = unit

    def _update(self, task: Task) -> None:
        if (index := self.index.pop(task, None)) is not None:
            self._forget(task, index)
        spot = task.placed or (task.hold and task.hold.placed)
        if not spot or self._ledger.tasks.get(task.pod.uid) is not task:
            return
        if not self._unused:
            self._unused.append(len(self.tasks))
            self.tasks.append(None)
            if len(self.tasks) > self.facts.shape[1]:
                self.numbers = np.hstack([self.numbers, np.zeros_like(self.numbers)])
                self.facts = np.hstack([self.facts, np.zeros_like(self.facts)])
        index = self.index[task] = self._unused.pop()
        self.tasks[index] = task
        if spot.node not in self._node_numbers:
            self._node_numbers[spot.node] = len(self._node_names)
            self._node_names.append(spot.node)
        self._on.setdefault(spot.node, {})[index] = None
        self._describe(task, index, spot.node)
        self.on_node_changed(spot.node)
        if task.gang is not None:
            self._gangs[task] = task.gang
        if task.live:
            own, needed = self._names[task] = known_as(task.pod), depends_on(task.pod)
            self._known_as.update(dict.fromkeys(own, task))
            for name in needed:
                self._dependents.setdefault(name, {})[task] = None

    def _forget(self, task: Task, index: int) -> None:
        node = self._node_names[self.numbers[NODE, index]]
        del self._on[node][index]
        self.on_node_changed(node)
        self.numbers[STATE, index], self.tasks[index] = EMPTY, None
        self._unused.append(index)
        self._gangs.pop(task, None)
        own, needed = self._names.pop(task, ((), ()))
        for name in own:
            self._known_as.pop(name, None)
        for name in needed:
            self._dependents[name].pop(task, None)
            if not self._dependents[name]:
                del self._dependents[name]

    def _describe(self, task: Task, index: int, node: str) -> None:
        ledger, pod, ask = self._ledger, task.pod, task.ask
        requests, priority = pod.requests, float(task.victim_priority)
        if task.placed is None and task.hold is not None:
            state, priority = HELD, task.hold.rank
        else:
            state = (
                STAYING if not task.leaving else DEPARTING if task in ledger.departing else STUCK
            )
        amount = accelerators(requests)
        queued = ask is not None and not ask.pinned
        leaf = self.leaf(ask.application.queue) + bool(amount) if ask and queued else 0
        budget = min(ledger.budgets.covering(pod), default=0)
        self.numbers[:, index] = state, self._node_numbers[node], leaf, index, budget, task.serial
        self.facts[:, index] = (
            priority,
            task.started,
            min(task.stops_at + task.grace, NEVER),
            ask.protected_until if ask else -math.inf,
            ask is not None and not ask.preemptible,
            task.is_service,
            task.profile is not None and not (ask and ask.pinned) and task.interruptible,
            task.gang is not None,
            amount or max(requests.get("cpu", 0), 1) * CPU_AMOUNT,
            pod.belongs_to_its_node,
            *[1 if name == "pods" else requests.get(name, 0) for name in self.resources],
        )

    # Reading

    def leaf(self, queue: Queue) -> int:
        """Its number for pods with no accelerators. The next is for those with some."""
        return self._leaves.setdefault(queue, 2 * len(self._leaves) + 2)

    @property
    def rows(self) -> Ints:
        """Each pod's node in the columns, or -1 if there is no such pod or node."""
        if self._rows is None:
            nodes, there = self.numbers[NODE], self.numbers[STATE] != EMPTY
            self._rows = (
                np.where(there, self._node_rows[nodes], -1) if self.index else nodes * 0 - 1
            )
        return self._rows

    def on(self, node: str) -> list[int]:
        return list(self._on.get(node, ()))

    def in_state(self, state: int) -> Mask:
        return np.asarray((self.numbers[STATE] == state) & (self.rows >= 0))

    def under(self, queue: Queue | None) -> Mask:
        """The pods of this queue and those below it, or with None all."""
        inside = np.full(2 * len(self._leaves) + 2, queue is None)
        for leaf, number in self._leaves.items():
            inside[number : number + 2] |= queue in leaf.lineage
        return np.asarray(inside[self.numbers[LEAF]])

    def ceilings(self, reach: Reach) -> Floats:
        """`Reach.by_leaf`, by the leaves' numbers."""
        numbers = [self.leaf(queue) + has for queue, has in reach.by_leaf]
        ceilings = np.full(2 * len(self._leaves) + 2, -np.inf)
        ceilings[numbers] = list(reach.by_leaf.values())
        return ceilings

    def reached(self, reach: Reach) -> Mask:
        """Of the pods that are staying."""
        facts = self.facts
        found = facts[PRIORITY] <= reach.priority
        if reach.by_leaf or reach.movable:
            allowed = facts[PRIORITY] <= self.ceilings(reach)[self.numbers[LEAF]]
            allowed |= (facts[MOVABLE] > 0) & reach.movable
            found |= allowed & (facts[PROTECTED] <= self._ledger.now)
        if reach.ending:
            found |= facts[STAYS] == 0
        return np.asarray(found & (self.numbers[STATE] == STAYING))

    def requests(self, names: Sequence[str], pods: Ints | Sequence[int]) -> Floats:
        """By resource and pod."""
        found = np.zeros((len(names), len(pods)))
        for number, name in enumerate(names):
            if name in self.resources:
                found[number] = self.facts[REQUESTS + self.resources.index(name)].take(pods)
        return found

    def charges(self, name: str, pods: Ints) -> Floats:
        """What these pods' queues are charged of a resource, which may be a flavour or a device."""
        directory = (tree := self._ledger.tree) and tree.config.directory
        indirect = directory and name in directory.COUNTS_AS.values()
        if not ("@" in name or indirect or self._ledger.cluster.objects.get(DeviceClass)):
            return np.asarray(self.requests([name], pods)[0])
        return np.array([self.tasks[index].charges.get(name, 0) for index in pods.tolist()], float)

    def usage(self, names: Sequence[str], pods: Mask) -> Floats:
        """By resource and node, what these pods request."""
        chosen = np.flatnonzero(pods & (self.rows >= 0))
        count, rows = len(self._ledger.cluster.table.names), self.rows[chosen]
        sums = [np.bincount(rows, each, count) for each in self.requests(names, chosen)]
        return np.array(sums, float).reshape(len(names), count)

    def free_without(self, name: str, pods: Mask) -> float:
        """What the nodes would have free in all. Room that is held already counts only once."""
        free = Nodes(self._ledger.cluster).free(name) + self.usage([name], pods)[0]
        return float(free.clip(0).sum())

    def dependents(self, task: Task) -> list[Task]:
        """The pods that end if this one does."""
        if not self._dependents:
            return []
        names = self._names.get(task, ((), ()))[0]
        return sorted((t for name in names for t in self._dependents.get(name, ())), key=BY_SERIAL)

    def needed_by(self, tasks: Sequence[Task]) -> list[int]:
        """The pods of these pending ones' own job: their gang's members, and their owners."""
        gang = tasks[0].gang
        owners = [self._known_as.get(name) for task in tasks for name in depends_on(task.pod)]
        own = (*owners, *(gang.members if gang else ()))
        return [self.index[task] for task in own if task in self.index]

    def job_of(self, task: Task) -> Job:
        """Its gang, or that of the pod on which it depends, or else that pod or itself."""
        needed = self._names.get(task, ((), ()))[1]
        return next((self._known_as[n] for n in needed if n in self._known_as), task).job
