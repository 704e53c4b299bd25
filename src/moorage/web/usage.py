"""A copy of how full each node is."""

from dataclasses import dataclass

import numpy as np

from moorage.cluster.columns import Ints
from moorage.engine.engine import Engine
from moorage.objects.node import Node


@dataclass(frozen=True)
class NodeUsage:
    """Arrays are by resource, in the order of `nodes`. Every scheduler's pods count."""

    nodes: list[Node]
    allocatable: dict[str, Ints]
    requested: dict[str, Ints]
    """Without the room that is only held for a pending pod, which overlaps that of its victims."""
    held: set[str]
    """The nodes on which some is."""

    def tenths(self, resource: str) -> Ints:
        """For each node, 0 for up to 10% used, and so on to 9; -1 if it has none of it."""
        allocatable = self.allocatable[resource]
        tenth = -(-10 * self.requested[resource] // np.maximum(allocatable, 1)) - 1
        return np.where(allocatable > 0, np.clip(tenth, 0, 9), -1)


def node_usage(engine: Engine) -> NodeUsage:
    cluster = engine.ledger.cluster
    table, count = cluster.table, len(cluster.table.names)
    allocatable = {
        name: column.values[:count].copy()
        for name, column in table.allocatable.items()
        if column.values.any()
    }
    requested = {name: table.requested[name].values[:count].copy() for name in allocatable}
    held = set()
    for task, hold in engine.ledger.holders():
        placed = hold.placed
        held.add(placed.node)
        if cluster.pods.get(task.pod.uid) is placed:
            for name, amount in (*placed.pod.requests.items(), ("pods", 1)):
                if name in requested:
                    requested[name][table.rows[placed.node]] -= amount
    return NodeUsage(list(table.nodes), allocatable, requested, held)


def total(column: Ints) -> int:
    """In Python's integers, which cannot overflow."""
    return sum(column.tolist())
