"""Finding the node on which room for one pod costs least."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.engine.making_room.victims import facts as facts_of
from moorage.engine.making_room.victims.budgets import Budgets
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.making_room.victims.table import PRIORITY_OFFSET, VictimTable
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Gang, Task
from moorage.objects.pod import Pod

NO_VICTIMS = "No preemption victims found for incoming pod"
NOT_HELPFUL = "Preemption is not helpful for scheduling"
_PROTECTED = "node(s) had only victims that a gang or a guarantee protects"
_NOT_TRIED = "node(s) were not tried"
# Each try runs the filters, so these bound the work when the estimate keeps being wrong.
_MAX_TRIES = 500
_MAX_CANDIDATES = 100
_MAX_CANDIDATES_IN_GANG = 8


class Candidate(NamedTuple):
    cost: tuple[float, ...]
    row: int
    victims: list[Task]


def with_gangs(victims: Sequence[Task]) -> list[Task]:
    """The victims, and the rest of each gang that they would leave below its minimum."""
    chosen = dict.fromkeys(victims)
    for gang in dict.fromkeys(task.gang for task in victims):
        if gang is not None:
            staying = [task for task in gang.members if task.live and task not in chosen]
            if not gang.stands_with(staying):
                chosen.update(dict.fromkeys(staying))
    return list(chosen)


class Search:
    """One search. It changes nothing."""

    def __init__(
        self,
        ledger: Ledger,
        table: VictimTable,
        budgets: Budgets,
        pipeline: Pipeline,
        task: Task,
        rules: Rules,
    ) -> None:
        self._ledger = ledger
        self._table = table
        self._budgets = budgets
        self._pipeline = pipeline
        self._task = task
        self._pod: Pod = task.pod
        self._rules = rules
        self._needs = pipeline.needs(task.pod)
        self._wholes: dict[tuple[Gang, str], list[Task]] = {}
        self._violating: set[Task] = set()
        self.reasons: Counter[str] = Counter()
        """If no node is found, why not."""

    def best(
        self, diagnosis: Diagnosis, within: Mask | None = None, departing: bool = True
    ) -> Candidate | None:
        """`departing` counts the room of pods on their way out as free."""
        helpful = diagnosis.evictable() if within is None else diagnosis.evictable() & within
        if extenders := self._pipeline.profile.extenders:
            helpful &= ~extenders.barred(self._pod, Nodes(self._ledger.cluster))
        self.reasons[NOT_HELPFUL] = len(helpful) - int(helpful.sum())
        if not helpful.any():
            return None
        estimate = self._table.estimate(self._needs, self._rules)
        hopeful = helpful & (estimate.eligible | (estimate.departing & departing))
        self.reasons[NO_VICTIMS] = int((helpful & ~hopeful).sum())
        short = estimate.short.any(axis=0)
        # Where the resource filter spoke first, the arrays also know what it would say now.
        known = hopeful & short & diagnosis.short_of_room()
        for name, mask in zip(self._needs, estimate.short, strict=True):
            reason = "Too many pods" if name == "pods" else f"Insufficient {name}"
            self.reasons[reason] = int((known & mask).sum())
        best = self._try_in_order(estimate.cost, hopeful & ~short)
        return best or self._try_in_order(estimate.cost, hopeful & short & ~known)

    def _try_in_order(self, cost: Floats, untried: Mask) -> Candidate | None:
        best: Candidate | None = None
        tries = 0
        wanted = _MAX_CANDIDATES_IN_GANG if self._task.gang else _MAX_CANDIDATES
        for row in _cheapest_first(cost, untried):
            if best is not None and (not wanted or best.cost <= tuple(cost[:, row])):
                break
            if tries == _MAX_TRIES:
                self.reasons[_NOT_TRIED] += int(untried.sum())
                break
            untried[row] = False
            before = self._ledger.cluster.version
            victims = self._victims_on(row)
            tries += self._ledger.cluster.version != before
            if victims is not None:
                wanted -= 1
                candidate = Candidate(self._cost(victims), row, victims)
                best = candidate if best is None or candidate.cost < best.cost else best
        return best

    def _victims_on(self, row: int) -> list[Task] | None:
        ledger, rules = self._ledger, self._rules
        present = ledger.on(ledger.cluster.table.names[row])
        departing = [task for task in present if task in ledger.departing]
        others = [task for task in present if task.gang is None or task.gang is not self._task.gang]
        allowed = [task for task in others if not task.leaving and rules.eligible(task)]
        eligible = [task for task in allowed if all(map(rules.eligible, self._whole(task)))]
        if not eligible and not departing:
            self.reasons[_PROTECTED if allowed else NO_VICTIMS] += 1
            return None
        eligible = self._in_order_of_reprieve(eligible)
        with ledger.undo.trial():
            for task in departing:
                ledger.take_out(task)
            victims = self._reprieve(row, eligible)
            if victims is not None and not self._permitted(victims):
                victims = self._reprieve(row, self._affordable(row, eligible))
            if victims is not None and not self._permitted(victims):
                self.reasons[_PROTECTED] += 1
                return None
        return victims if victims is None or not rules.evicts else with_gangs(victims)

    def _whole(self, task: Task) -> list[Task]:
        """The rest of its gang, if they would have to go with it."""
        if task.gang is None or not self._rules.evicts:
            return []
        key = task.gang, task.role
        if key not in self._wholes:
            whole = with_gangs([task])
            self._wholes[key] = whole if whole[1:] else []
        return self._wholes[key]

    def _permitted(self, victims: list[Task]) -> bool:
        rules = self._rules
        whole = with_gangs(victims) if rules.evicts else victims
        return all(map(rules.eligible, whole)) and rules.may_take(whole)

    def _affordable(self, row: int, eligible: list[Task]) -> list[Task]:
        """As many useful pods as the rules let go together, the least important first."""
        node = NodeInfo(self._ledger.cluster, row)
        lacking = [name for name, amount in self._needs.items() if node.free(name) < amount]
        chosen: list[Task] = []
        useful = [task for task in eligible if all(name in task.pod.requests for name in lacking)]
        for task in dict.fromkeys(useful[::-1] + eligible[::-1]):
            if self._permitted([*chosen, task]):
                chosen.append(task)
        return [task for task in eligible if task in chosen]

    def _importance(self, task: Task) -> tuple[float, float, float]:
        return -self._rules.rank(task), facts_of.started(task), task.pod.created

    def _in_order_of_reprieve(self, tasks: list[Task]) -> list[Task]:
        tasks.sort(key=self._importance)
        self._violating = self._budgets.violating(tasks) if self._rules.evicts else set()
        rank = self._rules.rank
        return sorted(tasks, key=lambda t: (t not in self._violating, -rank(t), not self._whole(t)))

    def _reprieve(self, row: int, eligible: list[Task]) -> list[Task] | None:
        """Take them all, then spare each in turn that the pod can fit beside."""
        ledger, pipeline, pod = self._ledger, self._pipeline, self._pod
        if pipeline.is_local(pod):
            # More room never hurts, so if resources alone decide, one run of the filters shows it.
            victims = _by_resources(NodeInfo(ledger.cluster, row), self._needs, eligible)
            with ledger.undo.trial():
                for task in victims:
                    ledger.lift(task)
                if pipeline.fits(pod, row):
                    return victims
        with ledger.undo.trial():
            restorers = [ledger.take_out(task) for task in eligible]
            diagnosis = pipeline.diagnose(pod, np.array([row]))
            if not len(diagnosis.feasible):
                self.reasons.update(diagnosis.reasons())
                return None
            victims = []
            for task, put_back in zip(eligible, restorers, strict=True):
                put_back()
                if not pipeline.fits(pod, row):
                    ledger.take_out(task)
                    victims.append(task)
            return victims

    def _cost(self, victims: list[Task]) -> tuple[float, ...]:
        ranks = [self._rules.rank(task) for task in victims]
        highest = max(ranks, default=-math.inf)
        starts = [facts_of.started(t) for t, r in zip(victims, ranks, strict=True) if r == highest]
        violating = self._violating.intersection(victims)
        if self._rules.evicts:
            violating |= self._budgets.violating(sorted(victims, key=self._importance))
        total = sum(ranks) + PRIORITY_OFFSET * len(ranks)
        return len(violating), highest, total, len(victims), -min(starts, default=facts_of.NEVER)


def _by_resources(node: NodeInfo, needs: Mapping[str, int], eligible: list[Task]) -> list[Task]:
    sizes = [
        [1 if n == "pods" else task.pod.requests.get(n, 0) for n in needs] for task in eligible
    ]
    slack = [
        node.free(name) - amount + sum(size[index] for size in sizes)
        for index, (name, amount) in enumerate(needs.items())
    ]
    victims = []
    for task, size in zip(eligible, sizes, strict=True):
        left = [room - amount for room, amount in zip(slack, size, strict=True)]
        if min(left, default=0) >= 0:
            slack = left
        else:
            victims.append(task)
    return victims


def _cheapest_first(cost: Floats, wanted: Mask) -> Iterator[int]:
    """The cheapest rows usually settle it, so the others are sorted only if they are reached."""
    cheapest = wanted.copy()
    for key in cost:
        cheapest &= key == key.min(where=cheapest, initial=np.inf)
    rest = np.flatnonzero(wanted & ~cheapest)
    yield from map(int, np.flatnonzero(cheapest))
    yield from map(int, rest[np.lexsort(cost[::-1, rest])])
