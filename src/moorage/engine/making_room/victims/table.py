"""Finding, for all nodes at once, the pods whose resources a pod would need.

The answer is an estimate that ranks the nodes. It knows nothing of other filters,
which can only add victims, so the best nodes are then tried for real.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.state import running as pods
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.running import Running
from moorage.engine.state.tasks import NEVER

# The facts kept of each pod. Its requests follow them.
_STATE, _BUDGET, _PRIORITY, _STARTED, _REQUESTS = range(5)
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
    """Budgets violated, highest and summed priority, victims, and minus their earliest start."""


class VictimTable:
    """What is known of each placed pod, as one array indexed by fact, position and node.

    A node's most important pod has position 0. The array is built when first needed.
    """

    def __init__(self, ledger: Ledger, running: Running) -> None:
        self._ledger = ledger
        self._running = running
        self._stale: set[str] = set()
        self._facts: Floats = np.zeros((_REQUESTS, 0, 0))
        self._built_for: Hashable = None
        self._last: tuple[Hashable, int, Estimate] | None = None

    def estimate(self, needs: Mapping[str, int], below: int) -> Estimate:
        cluster, described = self._ledger.cluster, self._refresh()
        key = below, tuple(needs.items()), tuple(self._ledger.budgets.allowed)
        last = self._last if self._last and self._last[0] == key else None
        touched = cluster.changed_since(last[1]) if last else None
        if last is None or described is None or touched is None:
            estimate = self._estimate(needs, below, None)
        elif (estimate := last[2]) and (rows := sorted({*described, *touched})):
            for whole, part in zip(
                estimate, self._estimate(needs, below, np.array(rows)), strict=True
            ):
                whole[..., rows] = part
        self._last = key, cluster.version, estimate
        return estimate

    def _refresh(self) -> list[int] | None:
        """Bring the facts up to date, and return the rows that changed, or None for all."""
        running, table = self._running, self._ledger.cluster.table
        fresh = {
            table.rows[name]: self._describe(name) for name in self._stale if name in table.rows
        }
        self._stale.clear()
        width = max((each.shape[1] for each in fresh.values()), default=0)
        if whole := self._built_for != (running.generation, table.layout):
            self._built_for, running.on_node_changed = (
                (running.generation, table.layout),
                self._note,
            )
            fresh = dict(enumerate(map(self._describe, table.names)))
            width = max((each.shape[1] for each in fresh.values()), default=0)
            self._facts = np.zeros((_REQUESTS + len(running.resources), width + 1, len(fresh)))
        elif width > self._facts.shape[1]:
            self._facts = np.pad(self._facts, ((0, 0), (0, width - self._facts.shape[1]), (0, 0)))
        for row, facts in fresh.items():
            self._facts[:, : facts.shape[1], row] = facts
            self._facts[_STATE, facts.shape[1] :, row] = pods.EMPTY
        return None if whole else list(fresh)

    def _note(self, node: str) -> None:
        if node in self._ledger.cluster.table.rows:
            self._stale.add(node)

    def _describe(self, node: str) -> Floats:
        running, there = self._running, self._running.on(node)
        facts, numbers = running.facts[:, there], running.numbers[:, there]
        order = np.lexsort((numbers[pods.SERIAL], facts[pods.STARTED], -facts[pods.PRIORITY]))
        kept = numbers[[pods.STATE, pods.BUDGET]], facts[[pods.PRIORITY, pods.STARTED]]
        return np.vstack([*kept, facts[pods.REQUESTS :]])[:, order[-_MAX_WIDTH:]]

    def _estimate(self, needs: Mapping[str, int], below: int, rows: Ints | None) -> Estimate:
        facts = self._facts if rows is None else self._facts[..., rows]
        nodes = Nodes(self._ledger.cluster, rows)
        departing = facts[_STATE] == pods.DEPARTING
        eligible = (facts[_STATE] == pods.STAYING) & (facts[_PRIORITY] < below)
        # No node has a resource that is not among ours, so any column will do for it.
        resources = self._running.resources
        columns = [resources.index(name) if name in resources else 0 for name in needs]
        requests = facts[[_REQUESTS + each for each in columns]]
        slack = np.array([nodes.free(name) - amount for name, amount in needs.items()], float)
        slack = slack.reshape(len(needs), len(nodes))
        slack += (requests * (eligible | departing)).sum(axis=1)
        short = slack < 0
        violating = self._violating(facts, eligible)
        taken = eligible.copy()
        for group in (violating, eligible & ~violating):
            for position in np.flatnonzero(group.any(axis=1)):
                own = requests[:, position]
                spared = group[position] & (own <= slack).all(axis=0)
                slack -= own * spared
                taken[position] ^= spared
        ranks = np.where(taken, facts[_PRIORITY], -np.inf)
        highest = ranks.max(axis=0)
        cost = [
            (taken & violating).sum(axis=0),
            highest,
            (ranks + PRIORITY_OFFSET).sum(axis=0, where=taken),
            taken.sum(axis=0),
            -facts[_STARTED].min(axis=0, where=taken & (ranks == highest), initial=NEVER),
        ]
        return Estimate(eligible.any(axis=0), departing.any(axis=0), short, np.array(cost))

    def _violating(self, facts: Floats, eligible: Mask) -> Mask:
        """Going down each node, the pods that come after their budget is used up."""
        violating = np.zeros_like(eligible)
        allowed = np.array(self._ledger.budgets.allowed)
        if len(allowed) > 1:
            budget: Any = facts[_BUDGET].astype(np.int64)
            rows, positions = np.nonzero((eligible & (allowed[budget] < len(budget))).T)
            budget = budget[positions, rows]
            keys = rows * len(allowed) + budget
            order = np.argsort(keys, kind="stable")
            earlier = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
            violating[positions[order], rows[order]] = earlier >= allowed[budget[order]]
        return violating
