"""Whose room a pod may take, under each kind of preemption."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine import standing
from moorage.engine.tasks import Task
from moorage.engine.victims import LEAF, PRIORITY, STAYS, Floats
from moorage.queues import Claim, Queue

Leaves = Mapping[Queue | None, int]


class Rules(ABC):
    key: Hashable
    """Equal for rules with the same mask."""
    reason = ""
    """Why a victim has to go."""
    evicts = True

    @abstractmethod
    def mask(self, facts: Floats, leaves: Leaves) -> Mask:
        """`eligible` over a victim table. It may include too many."""

    @abstractmethod
    def eligible(self, task: Task) -> bool: ...

    def may_take(self, victims: Sequence[Task]) -> bool:
        """Whether these eligible pods, still in place, may go together."""
        return True

    def rank(self, task: Task) -> float:
        return standing.rank(task)


class ByPriority(Rules):
    """kube-scheduler's: any pod of lower priority."""

    def __init__(self, below: int) -> None:
        self.key = "priority", below
        self.reason = f"it has a higher priority ({below})"
        self.below = below

    def mask(self, facts: Floats, leaves: Leaves) -> Mask:
        return np.asarray(facts[PRIORITY] < self.below)

    def eligible(self, task: Task) -> bool:
        return task.pod.priority < self.below


class ByClaim(Rules):
    """A queue's: up to its guarantee from other queues, or by priority inside a leaf."""

    def __init__(self, claim: Claim, now: float) -> None:
        self.key = "claim", tuple(claim.leaves.items())
        self.reason = claim.reason
        self.claim = claim
        self._now = now

    def mask(self, facts: Floats, leaves: Leaves) -> Mask:
        highest = np.array(
            [self.claim.leaves.get(leaf, -np.inf) if leaf else -np.inf for leaf in leaves]
        )
        return np.asarray(facts[PRIORITY] <= highest[facts[LEAF].astype(np.int64)])

    def eligible(self, task: Task) -> bool:
        return task.ask is not None and self.claim.eligible(task.ask, self._now)

    def may_take(self, victims: Sequence[Task]) -> bool:
        return self.claim.may_take([task.ask for task in victims if task.ask])


class ForDaemonSet(Rules):
    """A system DaemonSet's: its pod has one node to run on, and ignores guarantees and fences."""

    reason = "it belongs to a DaemonSet, and can run on no other node"

    def __init__(self, priority: int, now: float) -> None:
        self.key = "pinned", priority
        self._priority = priority
        self._now = now

    def mask(self, facts: Floats, leaves: Leaves) -> Mask:
        return np.asarray((facts[PRIORITY] <= self._priority) & (facts[LEAF] > 0))

    def eligible(self, task: Task) -> bool:
        ask = task.ask
        return (
            ask is not None
            and not ask.pinned
            and ask.priority <= self._priority
            and ask.protected_until <= self._now
        )

    def rank(self, task: Task) -> float:
        return standing.pinned_rank(task)


class ByWaiting(Rules):
    """A reservation's: nobody is evicted, and the pods that end soonest are waited for."""

    key = "waiting"
    evicts = False

    def __init__(self, now: float) -> None:
        self._now = now

    def mask(self, facts: Floats, leaves: Leaves) -> Mask:
        return np.asarray(facts[STAYS] == 0)

    def eligible(self, task: Task) -> bool:
        # Waiting for a server to end would keep the reserved nodes idle for good.
        return not standing.meant_to_stay(task)

    def rank(self, task: Task) -> float:
        return standing.ends(task, self._now)
