"""kube-scheduler's choice of victims for one pod, where no gang or queue is concerned."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.engine.causes import shortage
from moorage.engine.making_room.victims.table import PRIORITY_OFFSET, VictimTable
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import NEVER, Task

NO_VICTIMS = "No preemption victims found for incoming pod"
NOT_HELPFUL = "Preemption is not helpful for scheduling"
_NOT_TRIED = "node(s) were not tried"
# Each try runs the filters, so these bound the work when the estimate keeps being wrong.
_MAX_TRIES = 500
_MAX_CANDIDATES = 100


class Candidate(NamedTuple):
    cost: tuple[float, ...]
    row: int
    victims: list[Task]


class Search:
    """One search. It changes nothing."""

    def __init__(
        self, ledger: Ledger, table: VictimTable, pipeline: Pipeline, task: Task, below: int
    ) -> None:
        self._ledger = ledger
        self._table = table
        self._pipeline = pipeline
        self._pod = task.pod
        self._below = below
        self._needs = pipeline.needs(task.pod)
        self._violating: set[Task] = set()
        self.reasons: Counter[str] = Counter()
        """If no node is found, why not."""

    def best(self, diagnosis: Diagnosis, departing: bool) -> Candidate | None:
        """`departing` counts the room of pods on their way out as free."""
        helpful = diagnosis.evictable()
        if extenders := self._pipeline.profile.extenders:
            helpful &= ~extenders.barred(self._pod, Nodes(self._ledger.cluster))
        self.reasons[NOT_HELPFUL] = len(helpful) - int(helpful.sum())
        if not helpful.any():
            return None
        estimate = self._table.estimate(self._needs, self._below)
        hopeful = helpful & (estimate.eligible | (estimate.departing & departing))
        self.reasons[NO_VICTIMS] = int((helpful & ~hopeful).sum())
        short = estimate.short.any(axis=0)
        # Where the resource filter spoke first, the arrays also know what it would say now.
        known = hopeful & short & diagnosis.short_of_room()
        for name, mask in zip(self._needs, estimate.short, strict=True):
            self.reasons[shortage(name)] = int((known & mask).sum())
        best = self._try_in_order(estimate.cost, hopeful & ~short)
        return best or self._try_in_order(estimate.cost, hopeful & short & ~known)

    def _try_in_order(self, cost: Floats, untried: Mask) -> Candidate | None:
        best: Candidate | None = None
        tries = 0
        wanted = _MAX_CANDIDATES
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
        ledger = self._ledger
        present = ledger.on(ledger.cluster.table.names[row])
        departing = [task for task in present if task in ledger.departing]
        eligible = [task for task in present if task.live and task.victim_priority < self._below]
        if not eligible and not departing:
            self.reasons[NO_VICTIMS] += 1
            return None
        eligible.sort(key=_importance)
        self._violating = ledger.budgets.violating(eligible)
        eligible.sort(key=lambda task: task not in self._violating)
        with ledger.undo.trial():
            for task in departing:
                ledger.take_out(task)
            return self._reprieve(row, eligible)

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
        highest = max((task.priority for task in victims), default=-math.inf)
        first = min((task.started for task in victims if task.priority == highest), default=NEVER)
        violating = self._violating.intersection(victims)
        violating |= self._ledger.budgets.violating(sorted(victims, key=_importance))
        total = sum(task.priority + PRIORITY_OFFSET for task in victims)
        return len(violating), highest, total, len(victims), -first


def _importance(task: Task) -> tuple[float, float, float]:
    return -task.priority, task.started, task.pod.created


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
