"""Placing a group of pods together, inside the caller's trial."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.engine.diagnosis import Diagnosis
from moorage.engine.ledger import Ledger
from moorage.engine.pipeline import Pipeline
from moorage.engine.shapes import UNIT
from moorage.engine.tasks import Task, Want
from moorage.objects.pod import Pod, with_allocations

# Given a pod that fits nowhere, removes others and returns the row on which it then fits.
MakeRoom = Callable[[Task, Mask | None], int | None]
_MAX_REORDERINGS = 3
_MAX_DOMAINS_TO_CLEAR = 32


@dataclass
class Plan:
    placed: list[Task] = field(default_factory=list)
    stuck: Task | None = None
    """If the plan failed, the first pod that found no node."""
    diagnosis: Diagnosis | None = None
    """Of that pod, with the others in place, whatever the topology."""


class Planner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.pipelines: dict[str, Pipeline] = {}

    def pipeline(self, task: Task) -> Pipeline:
        assert task.profile is not None
        return self.pipelines[task.profile.name]

    def put(self, task: Task, row: int) -> None:
        """Place a pod on a node that it fits, with whatever the plugins allocate to it there."""
        cluster, pod = self._ledger.cluster, task.pod
        assert task.profile is not None
        annotations: dict[str, str] = {}
        details = {}
        for step in task.profile.allocate:
            if (
                step.allocate
                and step.applies(pod)
                and (got := step.allocate(pod, NodeInfo(cluster, row)))
            ):
                annotations |= got.annotations
                details[step.name] = got.detail
        if details:
            pod = with_allocations(pod, annotations, details)
        self._ledger.place(task, cluster.table.names[row], pod)

    def plan(
        self,
        want: Want,
        promised: Mapping[Task, str],
        make_room: MakeRoom | None = None,
    ) -> Plan:
        """Place all that `want` needs, or nothing. `promised` nodes are tried first."""
        failure = None
        for within in self._domains(want, make_room is not None):
            plan = self._arrange(want, within, promised, make_room)
            if plan.stuck is None:
                return plan
            failure = plan
        return failure or Plan(stuck=self._largest_first(want.tasks)[0])

    def _arrange(
        self,
        want: Want,
        within: Mask | None,
        promised: Mapping[Task, str],
        make_room: MakeRoom | None,
    ) -> Plan:
        """Greedy, which is exact for equal pods. Unequal ones get other orders, and packing."""
        shapes = {task: self._shape(task) for task in want.tasks}
        tasks = (
            list(want.tasks) if len(want.tasks) > want.count else self._largest_first(want.tasks)
        )
        tasks.sort(key=lambda task: task not in promised)
        first = plan = self._fill(want, tasks, shapes, within, promised, make_room, False)
        if len(set(shapes.values())) > 1:
            for _ in range(_MAX_REORDERINGS):
                if plan.stuck is None:
                    return plan
                plan = self._fill(want, tasks, shapes, within, {}, make_room, True)
                if plan.stuck is None or shapes[tasks[0]] == (stuck := shapes[plan.stuck]):
                    break
                tasks.sort(key=lambda task: shapes[task] != stuck)
                plan = self._fill(want, tasks, shapes, within, {}, make_room, False)
        return plan if plan.stuck is None else first

    def _fill(
        self,
        want: Want,
        tasks: Sequence[Task],
        shapes: Mapping[Task, Hashable],
        within: Mask | None,
        promised: Mapping[Task, str],
        make_room: MakeRoom | None,
        pack: bool,
    ) -> Plan:
        roles = Counter(want.roles)
        others = want.count - roles.total()
        plan = Plan()
        # The second round serves pods that need company. With pods to spare, nobody is
        # evicted until the first has placed those that fit as things are.
        rounds = (None if len(tasks) > want.count else make_room, make_room)
        with self._ledger.undo.trial() as trial:
            for round_ in rounds:
                full: set[Hashable] = set()
                plan.stuck, before = None, len(plan.placed)
                for task in tasks:
                    if task.placed or shapes[task] in full or not (roles[task.role] or others):
                        continue
                    row = self._find(task, within, promised.get(task), pack)
                    if row is None and (round_ is None or (row := round_(task, within)) is None):
                        full.add(shapes[task])
                        plan.stuck = plan.stuck or task
                        continue
                    self.put(task, row)
                    plan.placed.append(task)
                    if roles[task.role]:
                        roles[task.role] -= 1
                    else:
                        others -= 1
                if len(plan.placed) == want.count:
                    trial.keep()
                    return Plan(plan.placed)
                if len(plan.placed) == before and rounds[0] is rounds[1]:
                    break
            stuck = plan.stuck or next(task for task in tasks if not task.placed)
            explain = make_room is None and bool(plan.placed)
            return Plan([], stuck, self.pipeline(stuck).diagnose(stuck.pod) if explain else None)

    def _find(
        self, task: Task, within: Mask | None, promised: str | None, pack: bool
    ) -> int | None:
        pipeline = self.pipeline(task)
        row = self._ledger.cluster.table.rows.get(promised or "")
        if row is not None and (within is None or within[row]) and pipeline.fits(task.pod, row):
            return row
        return pipeline.choose(task.pod, within, self._snugness(task.pod) if pack else None)

    def _snugness(self, pod: Pod) -> Ints:
        """A bonus that outweighs the scorers, for nodes that the pod would leave least room on."""
        nodes = Nodes(self._ledger.cluster)
        share = np.zeros(len(nodes))
        for name, amount in pod.requests.items():
            share = np.maximum(share, amount / np.maximum(nodes.free(name), amount))
        return (share * 2**20).astype(np.int64) * UNIT

    def _shape(self, task: Task) -> Hashable:
        pipeline = self.pipeline(task)
        shape = pipeline.shape(task.pod)
        return task if shape is None else (pipeline, shape)

    def _largest_first(self, tasks: Sequence[Task]) -> list[Task]:
        nodes = Nodes(self._ledger.cluster)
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

    def _domains(self, want: Want, clearing: bool) -> Iterator[Mask | None]:
        """The sets of nodes to try, the tightest first. None is all nodes."""
        gang = want.tasks[0].gang
        spec = gang.spec if gang else None
        if gang is None or spec is None or not (spec.required_topology or spec.preferred_topology):
            yield None
            return
        anchors = [task.placed.node for task in gang.members if task.placed and not task.leaving]
        everywhere = np.ones(len(self._ledger.cluster.table.names), bool)
        required: Iterable[Mask] = [everywhere]
        if spec.required_topology:
            required = self._split(spec.required_topology, want, everywhere, anchors, clearing)
        for outer in required:
            if spec.preferred_topology and not clearing:
                yield from self._split(spec.preferred_topology, want, outer, anchors, clearing)
            yield outer

    def _split(
        self, key: str, want: Want, outer: Mask, anchors: Sequence[str], clearing: bool
    ) -> Iterator[Mask]:
        table = self._ledger.cluster.table
        column = table.label(key)
        domain = np.where(outer, column.values[: len(outer)], 0)
        if anchored := [table.rows[name] for name in anchors if name in table.rows]:
            if number := domain[anchored[0]]:
                yield domain == number
            return

        def room(task: Task, empty: bool) -> Ints:
            return np.bincount(domain, self._slots(task, empty), len(column.distinct)).astype(
                np.int64
            )

        tasks = self._largest_first(want.tasks)
        counts = Counter(task.pod.size for task in tasks)
        enough = np.arange(len(column.distinct)) > 0
        if len(tasks) == want.count or len(counts) == 1:
            for size, task in {task.pod.size: task for task in tasks}.items():
                enough &= room(task, clearing) >= min(counts[size], want.count)
        numbers = np.flatnonzero(enough & (np.bincount(domain, minlength=len(enough)) > 0))
        free = room(tasks[0], False)[numbers]
        # To make room, start where there is most of it already.
        order = np.argsort(-free if clearing else free, kind="stable")
        for number in numbers[order[:_MAX_DOMAINS_TO_CLEAR] if clearing else order]:
            yield domain == number

    def _slots(self, task: Task, empty: bool) -> Ints:
        """At most how many pods of this size each node could take, now or once emptied."""
        nodes = Nodes(self._ledger.cluster)
        slots = np.full(len(nodes), 2**20)
        for name, amount in self.pipeline(task).needs(task.pod).items():
            room = nodes.allocatable(name) if empty else np.maximum(nodes.free(name), 0)
            slots = np.minimum(slots, room // amount)
        return slots
