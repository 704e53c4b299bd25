"""Finding, for all nodes at once, the pods whose resources a pod would need.

The answer is an estimate that ranks the nodes. It knows nothing of other filters or of gangs,
which can only add victims, so the best nodes are then tried for real.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.making_room.victims import facts as facts_of
from moorage.engine.making_room.victims.budgets import Budgets
from moorage.engine.making_room.victims.facts import BUDGET, ENDS, RANK, REQUESTS, STARTED, STATE
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Task
from moorage.queues import Queue

_STAYING, _DEPARTING = 1, 2
# Only a node's least important pods are estimated with, so one crowded node widens nothing.
_MAX_WIDTH = 256
PRIORITY_OFFSET = 2**31


class Estimate(NamedTuple):
    """The last axis of each array is the nodes."""

    eligible: Mask
    """The node has a pod that may be taken."""
    departing: Mask
    short: Mask
    """For each resource needed: it would be short even with all those gone."""
    cost: Floats
    """Budgets violated, highest rank, sum of ranks, victims, and minus their earliest start."""


class VictimTable:
    """What is known of each placed pod, as one array indexed by fact, position and node.

    A node's most important pod has position 0. The array is built when first needed.
    """

    def __init__(self, ledger: Ledger, budgets: Budgets) -> None:
        self._ledger = ledger
        self._budgets = budgets
        self._by_node: dict[str, Floats] = {}
        self._stale: set[str] = set()
        self._resources: list[str] = []
        self._facts: Floats = np.zeros((REQUESTS, 0, 0))
        self._layout = -1
        self.leaves: dict[Queue | None, int] = {None: 0}
        self._last: tuple[Hashable, Estimate] | None = None

    def changed(self, node: str) -> None:
        if self._resources:
            self._stale.add(node)

    def reset(self) -> None:
        self._resources = []
        self._stale.clear()

    def estimate(self, needs: Mapping[str, int], rules: Rules) -> Estimate:
        changed = self._refresh()
        key = rules.key, tuple(needs.items()), tuple(self._budgets.allowed)
        if changed is None or self._last is None or self._last[0] != key:
            self._last = key, self._estimate(needs, rules, None)
        elif len(changed):
            for whole, part in zip(
                self._last[1], self._estimate(needs, rules, changed), strict=True
            ):
                whole[..., changed] = part
        return self._last[1]

    def _refresh(self) -> Ints | None:
        """Bring the facts up to date, and return the rows that changed, or None for all."""
        table = self._ledger.cluster.table
        if self._resources != list(table.requested) or len(self.leaves) > 65536:
            self._resources, self.leaves, self._layout = list(table.requested), {None: 0}, -1
            self._by_node.clear()
        for name in self._stale:
            self._by_node.pop(name, None)
        names = [name for name in self._stale if name in table.rows]
        self._stale.clear()
        self._by_node.update((name, self._describe(name)) for name in names)
        whole = self._layout != table.layout or any(
            self._by_node[name].shape[1] > self._facts.shape[1] for name in names
        )
        if whole:
            names, known, self._layout = table.names, self._by_node, table.layout
            self._by_node = {n: known[n] if n in known else self._describe(n) for n in names}
            width = max((each.shape[1] for each in self._by_node.values()), default=0)
            self._facts = np.zeros((REQUESTS + len(self._resources), width + 1, len(names)))
        for name in names:
            facts, row = self._by_node[name], table.rows[name]
            self._facts[:, : facts.shape[1], row] = facts
            self._facts[STATE, facts.shape[1] :, row] = 0
        return None if whole else np.array([table.rows[name] for name in names], np.int64)

    def _describe(self, node: str) -> Floats:
        ledger = self._ledger
        tasks = [task for task in ledger.on(node) if not task.leaving or task in ledger.departing]
        facts = sorted(map(self._facts_of, tasks), key=lambda each: (-each[RANK], each[STARTED]))
        return np.array(facts[-_MAX_WIDTH:]).reshape(-1, REQUESTS + len(self._resources)).T

    def _facts_of(self, task: Task) -> list[float]:
        pod, ask = task.pod, task.ask
        leaf = ask.application.queue if ask and not ask.pinned else None
        requests = pod.requests
        return [
            _DEPARTING if task.leaving else _STAYING,
            pod.priority,
            facts_of.rank(task),
            facts_of.started(task),
            facts_of.ends(task, self._ledger.now),
            facts_of.meant_to_stay(task),
            self.leaves.setdefault(leaf, len(self.leaves)),
            min(self._budgets.covering(pod), default=0),
            *(1 if name == "pods" else requests.get(name, 0) for name in self._resources),
        ]

    def _estimate(self, needs: Mapping[str, int], rules: Rules, rows: Ints | None) -> Estimate:
        facts = self._facts if rows is None else self._facts[..., rows]
        nodes = Nodes(self._ledger.cluster, rows)
        departing = facts[STATE] == _DEPARTING
        eligible = (facts[STATE] == _STAYING) & rules.mask(facts, self.leaves)
        # No node has a resource that is not among ours, so any column will do for it.
        columns = [self._resources.index(n) if n in self._resources else 0 for n in needs]
        requests = facts[[REQUESTS + each for each in columns]]
        slack = np.array([nodes.free(name) - amount for name, amount in needs.items()], float)
        slack = slack.reshape(len(needs), len(nodes))
        slack += (requests * (eligible | departing)).sum(axis=1)
        short = slack < 0
        violating = self._violating(facts, eligible) if rules.evicts else eligible & False
        taken = eligible.copy()
        for group in (violating, eligible & ~violating):
            for position in np.flatnonzero(group.any(axis=1)):
                own = requests[:, position]
                spared = group[position] & (own <= slack).all(axis=0)
                slack -= own * spared
                taken[position] ^= spared
        ranks = np.where(taken, facts[RANK if rules.evicts else ENDS], -np.inf)
        highest = ranks.max(axis=0)
        cost = [
            (taken & violating).sum(axis=0),
            highest,
            (ranks + PRIORITY_OFFSET).sum(axis=0, where=taken),
            taken.sum(axis=0),
            -facts[STARTED].min(axis=0, where=taken & (ranks == highest), initial=facts_of.NEVER),
        ]
        return Estimate(eligible.any(axis=0), departing.any(axis=0), short, np.array(cost))

    def _violating(self, facts: Floats, eligible: Mask) -> Mask:
        """Going down each node, the pods that come after their budget is used up."""
        violating = np.zeros_like(eligible)
        allowed = np.array(self._budgets.allowed)
        if len(allowed) > 1:
            budget: Any = facts[BUDGET].astype(np.int64)
            rows, positions = np.nonzero((eligible & (allowed[budget] < len(budget))).T)
            budget = budget[positions, rows]
            keys = rows * len(allowed) + budget
            order = np.argsort(keys, kind="stable")
            earlier = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
            violating[positions[order], rows[order]] = earlier >= allowed[budget[order]]
        return violating
