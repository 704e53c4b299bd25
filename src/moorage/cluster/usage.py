"""A copy of how full each node is."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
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

    @classmethod
    def of(cls, cluster: Cluster, holds: Iterable[Placed]) -> "NodeUsage":
        table, count = cluster.table, len(cluster.table.names)
        allocatable = {
            name: column.values[:count].copy()
            for name, column in table.allocatable.items()
            if column.values.any()
        }
        requested = {name: table.requested[name].values[:count].copy() for name in allocatable}
        held = set()
        for placed in holds:
            held.add(placed.node)
            if cluster.pods.get(placed.pod.uid) is placed:
                for name, amount in (*placed.pod.requests.items(), ("pods", 1)):
                    if name in requested:
                        requested[name][table.rows[placed.node]] -= amount
        return cls(list(table.nodes), allocatable, requested, held)

    def tenths(self, resource: str) -> Ints:
        """For each node, 0 for up to 10% used, and so on to 9; -1 if it has none of it."""
        allocatable = self.allocatable[resource]
        tenth = -(-10 * self.requested[resource] // np.maximum(allocatable, 1)) - 1
        return np.where(allocatable > 0, np.clip(tenth, 0, 9), -1)


def total(column: Ints) -> int:
    """In Python's integers, which cannot overflow."""
    return sum(column.tolist())
