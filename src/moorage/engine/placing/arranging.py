"""Placing a group of pods together, inside the caller's trial."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from moorage.cluster.columns import Floats, Mask
from moorage.engine.placing.backtracking import MAX_MEMBERS, Backtracking
from moorage.engine.placing.demand import Demand
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.domains import domains_for, mutual_affinity
from moorage.engine.placing.packing import MAX_PACKED, pack
from moorage.engine.placing.placer import Placer
from moorage.engine.state.lacks import less_claims
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Task, Want
from moorage.jobs.wants import Wanted

MAX_CHOICES = 16
_MAX_REORDERINGS = 3


class RoomMaker(Protocol):
    """Removes other pods in the trial, as the arranger comes to need their room."""

    def domains(self, want: Want, within: Mask | None) -> Iterable[Mask | None]: ...

    def for_group(self, want: Want, within: Mask | None) -> tuple[Want, Mapping[Task, str]]:
        """The pods to place, and the nodes that it has cleared for them, if it could."""

    def for_pod(self, task: Task, within: Mask | None) -> int | None:
        """Given a pod that fits nowhere, the row on which it then does."""


@dataclass
class Plan:
    placed: list[Task] = field(default_factory=list)
    stuck: Task | None = None
    """If the plan failed, the first pod that found no node."""
    diagnosis: Diagnosis | None = None
    """Of that pod, with the others in place, whatever the topology."""


class Arranger(EnginePart):
    """Puts one job's pods on nodes one after another, and reconsiders if that fails."""

    def __init__(self, state: SharedState, placer: Placer, want: Want) -> None:
        super().__init__(state)
        self.placer = placer
        self.demand = Demand(state.ledger.cluster, placer.pipeline, want)
        self.promised: Mapping[Task, str] = {}
        """These nodes are tried first."""
        self.maker: RoomMaker | None = None

    def free(self) -> Floats:
        """The room that the job may use now."""
        return less_claims(self.demand.free(), self._reservations.claimed(self.demand.names))

    def plan(self, want: Want, within: Mask | None = None) -> Plan:
        """Place all that `want` needs, or nothing."""
        failure, rows = None, self._ledger.cluster.table.rows
        domains: Iterable[Mask | None] = [within]
        if self.maker is not None:
            domains = self.maker.domains(want, within)
        elif want.required or want.preferred or mutual_affinity(want.tasks):
            kept = [rows[node] for t in want.tasks if (node := self.promised.get(t)) in rows]
            domains = domains_for(want, self.demand, self.free(), within, kept)
        for domain in domains:
            plan = self.arrange(want, domain)
            if plan.stuck is None:
                return plan
            failure = failure if failure and domain is not within else plan
        return failure or Plan(stuck=next(iter(self.demand.counts(want.tasks))).tasks[0])

    def arrange(self, want: Want, within: Mask | None) -> Plan:
        """The same, inside one domain that has been chosen."""
        if not want.parts:
            return self._arrange_flat(want, within)
        parts = sorted(want.parts, key=lambda part: not any(t in self.promised for t in part.tasks))
        if want.min_parts == len(parts):
            parts.sort(key=lambda part: -part.count)
        for _ in range(_MAX_REORDERINGS):
            plan, failed = self._arrange_parts(want, parts, within)
            if failed is None or self._looks(failed) == self._looks(parts[0]):
                break
            parts.sort(key=lambda part: part is not failed)
        return plan

    def _looks(self, want: Want) -> Hashable:
        return want.count, want.required, *self.demand.counts(want.tasks).items()

    def _arrange_parts(
        self, want: Want, parts: Sequence[Want], within: Mask | None
    ) -> tuple[Plan, Want | None]:
        """With a plan that fails comes the first part that did."""
        placed: list[Task] = []
        loose, done, failure = want.loose, 0, None
        hopeless = set()
        with self._ledger.undo.trial() as trial:
            for number, part in enumerate(parts):
                enough = done >= want.min_parts and len(placed) + len(loose) >= want.count
                if enough or done + len(parts) - number < want.min_parts:
                    break
                if self.demand.plain and not part.anchors and self._looks(part) in hopeless:
                    continue
                plan = self.plan(part, within)
                placed, done = placed + plan.placed, done + (plan.stuck is None)
                if plan.stuck is not None:
                    failure = failure or (plan, part)
                    hopeless |= set() if part.anchors else {self._looks(part)}
            rest = max(want.count - len(placed), sum(want.roles.values()))
            if done < want.min_parts or rest > len(loose):
                return failure or (Plan(stuck=want.tasks[0]), None)
            plan = self._arrange_flat(Wanted(loose, rest, want.roles), within) if rest else Plan()
            if plan.stuck is None:
                trial.keep()
                plan = Plan(placed + plan.placed)
        return plan, None

    def _arrange_flat(self, want: Want, within: Mask | None) -> Plan:
        """Greedy, which is exact for equal pods that ignore each other. Others get more tries."""
        with self._ledger.undo.trial() as trial:
            promised = self.promised
            if self.maker is not None:
                want, promised = self.maker.for_group(want, within)
            shapes = {task: self.placer.shape(task) for task in want.tasks}
            tasks = self._largest_first(want) if len(want.tasks) == want.count else [*want.tasks]
            tasks.sort(key=lambda task: task not in promised)
            plan = self._fill(want, tasks, shapes, within, promised, False)
            if plan.stuck is not None and want.count > 1:
                plan = self._reconsider(want, tasks, shapes, within) or plan
            if plan.stuck is None:
                trial.keep()
        return plan

    def _largest_first(self, want: Want) -> list[Task]:
        ranks = {kind: rank for rank, kind in enumerate(self.demand.kinds)}
        return sorted(want.tasks, key=lambda task: ranks[self.demand.kind_of[task]])

    def _reconsider(
        self, want: Want, tasks: list[Task], shapes: Mapping[Task, Hashable], within: Mask | None
    ) -> Plan | None:
        demand, unequal = self.demand, len(set(shapes.values())) > 1
        if demand.plain and len(demand.counts(want.tasks)) == 1:
            return None
        for _ in range(_MAX_REORDERINGS if unequal else 0):
            plan = self._fill(want, tasks, shapes, within, {}, True)
            if plan.stuck is None:
                return plan
            if shapes[tasks[0]] == (stuck := shapes[plan.stuck]):
                break
            tasks.sort(key=lambda task: shapes[task] != stuck)
            if (plan := self._fill(want, tasks, shapes, within, {}, False)).stuck is None:
                return plan
        if self.maker is not None:
            return None
        choices = list(islice(want.choices(demand.kind_of.__getitem__), MAX_CHOICES))
        for choice in choices if unequal else ():
            tasks = self._largest_first(choice)
            packed = self._packed(choice, within) if choice.count <= MAX_PACKED else {}
            if packed is not None:
                plan = self._fill(choice, tasks, shapes, within, packed, True)
                if plan.stuck is None:
                    return plan
        if choices and unequal and not demand.plain and want.count <= MAX_MEMBERS:
            tasks = self._largest_first(choices[0])
            if Backtracking(self._ledger, self.placer, within).place(tasks):
                return Plan(tasks)
        return None

    def _packed(self, want: Want, within: Mask | None) -> dict[Task, str] | None:
        """Nodes on which a small gang's requests add up. The filters still have the last word."""
        rows = pack(self.demand.counts(want.tasks), self.free(), within)
        if rows is None:
            return None
        names = self._ledger.cluster.table.names
        return {task: names[rows[self.demand.kind_of[task]].pop()] for task in want.tasks}

    def _fill(
        self,
        want: Want,
        tasks: Sequence[Task],
        shapes: Mapping[Task, Hashable],
        within: Mask | None,
        promised: Mapping[Task, str],
        snug: bool,
    ) -> Plan:
        roles, placer, maker = Counter(want.roles), self.placer, self.maker
        others = want.count - roles.total()
        plan = Plan()
        # The second round serves pods that need company. With pods to spare, nobody is
        # evicted until the first has placed those that fit as things are.
        rounds = (None if len(tasks) > want.count else maker, maker)
        with self._ledger.undo.trial() as trial:
            for round_ in rounds:
                full: set[Hashable] = set()
                plan.stuck, before = None, len(plan.placed)
                for task in tasks:
                    if task.placed or not (roles[task.role] or others):
                        continue
                    if shapes[task] in full and task not in promised:
                        continue
                    row = placer.find(task, within, promised.get(task, ""), snug)
                    if row is None and (
                        round_ is None or (row := round_.for_pod(task, within)) is None
                    ):
                        full.add(shapes[task])
                        plan.stuck = plan.stuck or task
                        continue
                    placer.put(task, row)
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
            explain = maker is None and bool(plan.placed)
            diagnosis = placer.pipeline(stuck).diagnose(stuck.pod) if explain else None
            return Plan([], stuck, diagnosis)
