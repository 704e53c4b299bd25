"""Disruption budgets. They steer the choice of victims, and veto only moves."""

from collections import Counter
from collections.abc import Iterable

from moorage.cluster.matching import PodSelector, SelectorIndex
from moorage.engine.state.tasks import Task
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.pod import Pod


class Budgets:
    """Each budget has a number, which indexes `allowed`. Number 0 is no budget."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._budgets: dict[int, PodDisruptionBudget] = {}
        self._unused: list[int] = []
        self._index: SelectorIndex[int] = SelectorIndex()
        self.allowed = [2**31]

    def update(self, old: PodDisruptionBudget | None, new: PodDisruptionBudget | None) -> bool:
        """Return whether different pods may now be covered."""
        if old is not None:
            number = self._numbers.pop(old.key)
            self._index.discard(number)
            del self._budgets[number]
            self._unused.append(number)
        if new is not None:
            if not self._unused:
                self._unused.append(len(self.allowed))
                self.allowed.append(0)
            number = self._numbers[new.key] = self._unused.pop()
            self._budgets[number] = new
            self.allowed[number] = new.status.disruptions_allowed if new.status else 0
            if new.spec.selector and (requirements := new.spec.selector.requirements):
                self._index.add(number, PodSelector(requirements, frozenset([new.namespace])))
        return old is None or new is None or old.spec.selector != new.spec.selector

    def covering(self, pod: Pod) -> list[int]:
        if not self._budgets or not pod.metadata.labels:
            return []
        return [
            number
            for number in self._index.matching(pod)
            if not ((status := self._budgets[number].status) and pod.name in status.disrupted_pods)
        ]

    def violating(self, tasks: Iterable[Task]) -> set[Task]:
        """Those whose eviction, in this order, would exceed a budget."""
        used: Counter[int] = Counter()
        found = set()
        for task in tasks:
            for number in self.covering(task.pod):
                used[number] += 1
                if used[number] > self.allowed[number]:
                    found.add(task)
        return found

    def spend(self, pod: Pod) -> None:
        """Count an eviction until the budget's controller does."""
        for number in self.covering(pod):
            self.allowed[number] -= 1
