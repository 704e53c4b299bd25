"""Taking back earlier members' nodes and devices, for a small gang whose members interact."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from moorage.cluster.columns import Mask
from moorage.cluster.nodes import NodeInfo
from moorage.engine.placing.placer import Placer
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Task
from moorage.objects.node import HOSTNAME

MAX_MEMBERS = 64
_MAX_STEPS = 256
_MAX_NODES = 64


class Backtracking:
    """One search, bounded in steps. What it finds stays placed."""

    def __init__(self, ledger: Ledger, placer: Placer, within: Mask | None) -> None:
        self._ledger = ledger
        self._placer = placer
        self._within = np.ones(len(ledger.cluster.table.names), bool) if within is None else within
        self._steps = 0

    def place(self, tasks: Sequence[Task]) -> bool:
        # One that has no node yet may be waiting for the company of another.
        task = next((t for t in tasks if self._find(t, self._within) is not None), None)
        if task is None:
            return not tasks
        rest = [each for each in tasks if each is not task]
        for row in self._nodes(task):
            for fallback in count():
                with self._ledger.undo.trial() as trial:
                    if not self._placer.put(task, row, fallback):
                        break
                    if self.place(rest):
                        trial.keep()
                        return True
                if self._steps > _MAX_STEPS:
                    return False
        return False

    def _find(self, task: Task, within: Mask) -> int | None:
        self._steps += 1
        return self._placer.find(task, within) if self._steps <= _MAX_STEPS else None

    def _nodes(self, task: Task) -> Iterator[int]:
        """The best first. Those that look like one that has failed come last."""
        cluster, untried = self._ledger.cluster, self._within.copy()
        seen, twins = set(), []
        for _ in range(_MAX_NODES):
            if (row := self._placer.find(task, untried)) is None:
                break
            untried[row], node = False, NodeInfo(cluster, row)
            labels = frozenset(each for each in node.labels.items() if each[0] != HOSTNAME)
            looks = labels, *map(node.free, cluster.table.allocatable)
            if looks in seen:
                twins.append(row)
            else:
                seen.add(looks)
                yield row
        yield from twins
