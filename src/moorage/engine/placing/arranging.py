"""Placing a group of pods together, inside the caller's trial."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.domains import Domains, largest_first
from moorage.engine.placing.packing import Item, pack
from moorage.engine.placing.pipeline import Pipeline, TieBreaker
from moorage.engine.placing.shapes import UNIT
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Task, Want
from moorage.framework.profile import Profiles
from moorage.objects.meta import Object
from moorage.objects.pod import Pod, with_allocations

# Given a pod that fits nowhere, removes others and returns the row on which it then fits.
MakeRoom = Callable[[Task, Mask | None], int | None]
_MAX_REORDERINGS = 3
_MAX_PACKED = 32
_MAX_DIAGNOSES = 256


@dataclass
class Plan:
    placed: list[Task] = field(default_factory=list)
    stuck: Task | None = None
    """If the plan failed, the first pod that found no node."""
    diagnosis: Diagnosis | None = None
    """Of that pod, with the others in place, whatever the topology."""
    fitting: int = 0
    """If the plan failed, how many pods had found a node."""


class Arranger:
    """Puts a job's pods on nodes one after another, and tries other orders if that fails."""

    def __init__(self, ledger: Ledger, seed: int, cached: bool) -> None:
        self._ledger = ledger
        self._cached = cached
        self.ties = TieBreaker(seed)
        self._pipelines: dict[str, Pipeline] = {}
        self._diagnoses: dict[Hashable, Diagnosis] = {}
        self._diagnosed_at = -1

    def configure(self, profiles: Profiles) -> None:
        self._diagnoses.clear()
        self._pipelines = {
            name: Pipeline(profile, self._ledger.cluster, self.ties, self._cached)
            for name, profile in profiles.by_name.items()
        }

    def changed(self, kind: type[Object]) -> None:
        """An object of this kind came, changed or went."""
        self._diagnoses.clear()
        for pipeline in self._pipelines.values():
            pipeline.changed(kind)

    def diagnose(self, task: Task) -> Diagnosis:
        """Pods of one shape fail alike, so a diagnosis is kept until anything changes."""
        pipeline, version = self.pipeline(task), self._ledger.cluster.version
        shape = pipeline.shape(task.pod) if self._cached else None
        if shape is None:
            return pipeline.diagnose(task.pod)
        if self._diagnosed_at != version or len(self._diagnoses) > _MAX_DIAGNOSES:
            self._diagnosed_at = version
            self._diagnoses.clear()
        key = pipeline, shape
        if key not in self._diagnoses:
            self._diagnoses[key] = pipeline.diagnose(task.pod)
        return self._diagnoses[key]

    def pipeline(self, task: Task) -> Pipeline:
        assert task.profile is not None
        return self._pipelines[task.profile.name]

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

    def plan(self, want: Want, promised: Mapping[Task, str]) -> Plan:
        """Place all that `want` needs, or nothing. `promised` nodes are tried first."""
        failure = None
        for domain in self.domains(want, clearing=False):
            plan = self.arrange(want, domain.nodes, promised)
            if plan.stuck is None:
                return plan
            failure = failure if failure and domain.nodes is not None else plan
        return failure or Plan(stuck=largest_first(self._ledger.cluster, want.tasks)[0])

    def domains(self, want: Want, *, clearing: bool) -> Domains:
        return Domains(self._ledger.cluster, self.pipeline, want, clearing)

    def arrange(
        self,
        want: Want,
        within: Mask | None,
        promised: Mapping[Task, str],
        make_room: MakeRoom | None = None,
    ) -> Plan:
        """Greedy, which is exact for equal pods. Unequal ones get other orders, and packing."""
        shapes = {task: self._shape(task) for task in want.tasks}
        tasks = list(want.tasks)
        if 1 < len(tasks) == want.count:
            tasks = largest_first(self._ledger.cluster, tasks)
        tasks.sort(key=lambda task: task not in promised)
        first = plan = self._fill(want, tasks, shapes, within, promised, make_room, False)
        if first.stuck is None or len(set(shapes.values())) == 1:
            return first
        for _ in range(_MAX_REORDERINGS):
            plan = self._fill(want, tasks, shapes, within, {}, make_room, True)
            if plan.stuck is None or shapes[tasks[0]] == (stuck := shapes[plan.stuck]):
                break
            tasks.sort(key=lambda task: shapes[task] != stuck)
            plan = self._fill(want, tasks, shapes, within, {}, make_room, False)
            if plan.stuck is None:
                break
        if plan.stuck and not make_room and (packed := self._packed(want, shapes, within)):
            plan = self._fill(want, list(packed), shapes, within, packed, None, True)
        return plan if plan.stuck is None else first

    def _packed(
        self, want: Want, shapes: Mapping[Task, Hashable], within: Mask | None
    ) -> dict[Task, str]:
        """Nodes on which a small gang's requests add up. The filters still have the last word."""
        if not len(want.tasks) == want.count <= _MAX_PACKED:
            return {}
        cluster = self._ledger.cluster
        alike: dict[Hashable, list[Task]] = {}
        for task in largest_first(cluster, want.tasks):
            alike.setdefault(shapes[task], []).append(task)
        needs = [self.pipeline(tasks[0]).needs(tasks[0].pod) for tasks in alike.values()]
        names = sorted({name for each in needs for name in each})
        items: list[Item] = []
        for tasks, need in zip(alike.values(), needs, strict=True):
            rows = self.pipeline(tasks[0]).diagnose(tasks[0].pod).feasible
            rows = rows if within is None else rows[within[rows]]
            if not len(rows):
                return {}
            # With a node for every member, more choices add nothing.
            size = tuple(need.get(name, 0) for name in names)
            items += len(tasks) * [Item(size, tuple(rows[: want.count].tolist()))]
        used = {row for item in items for row in item.rows}
        free = {row: [max(0, NodeInfo(cluster, row).free(n)) for n in names] for row in used}
        ordered = (task for tasks in alike.values() for task in tasks)
        chosen = zip(ordered, pack(items, free) or (), strict=False)
        return {task: cluster.table.names[row] for task, row in chosen}

    def _fill(
        self,
        want: Want,
        tasks: Sequence[Task],
        shapes: Mapping[Task, Hashable],
        within: Mask | None,
        promised: Mapping[Task, str],
        make_room: MakeRoom | None,
        snug: bool,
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
                    row = self._find(task, within, promised.get(task), snug)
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
            diagnosis = self.pipeline(stuck).diagnose(stuck.pod) if explain else None
            return Plan([], stuck, diagnosis, len(plan.placed))

    def _find(
        self, task: Task, within: Mask | None, promised: str | None, snug: bool
    ) -> int | None:
        pipeline = self.pipeline(task)
        row = self._ledger.cluster.table.rows.get(promised or "")
        if row is not None and (within is None or within[row]) and pipeline.fits(task.pod, row):
            return row
        return pipeline.choose(task.pod, within, self._snugness(task.pod) if snug else None)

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
