"""What a plugin sees of the nodes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from moorage.cluster.columns import Column, Ints, Mask
from moorage.cluster.counter import NodeCounter
from moorage.cluster.matching import PodSelector
from moorage.cluster.state import Cluster
from moorage.objects.node import Node, Taint
from moorage.objects.pod import Pod
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement, equalities

S = TypeVar("S", bound=np.generic)


@final
class NodeInfo:
    """One node and what is on it. Amounts are millicores of cpu, and whole units of the rest."""

    __slots__ = ("_cluster", "_row")

    def __init__(self, cluster: Cluster, row: int) -> None:
        self._cluster = cluster
        self._row = row

    @property
    def node(self) -> Node:
        return self._cluster.table.nodes[self._row]

    @property
    def name(self) -> str:
        return self._cluster.table.names[self._row]

    @property
    def labels(self) -> Mapping[str, str]:
        return self.node.metadata.labels

    @property
    def annotations(self) -> Mapping[str, str]:
        return self.node.metadata.annotations

    @property
    def pods(self) -> list[Pod]:
        return [placed.pod for placed in self._cluster.pods_on.get(self.name, {}).values()]

    def allocatable(self, resource: str) -> int:
        table = self._cluster.table
        return table.allocatable.get(resource, table.zeros).cells[self._row]

    def requested(self, resource: str) -> int:
        table = self._cluster.table
        return table.requested.get(resource, table.zeros).cells[self._row]

    def free(self, resource: str) -> int:
        return self.allocatable(resource) - self.requested(resource)


@final
class Nodes:
    """Some of the cluster's nodes, read-only, perhaps as they would be after a planned change.

    Each method returns a NumPy array with one entry for each of the `len(nodes)` nodes. Neither
    the object nor its arrays may be kept after the call that received it. Amounts are millicores
    of cpu, and whole units of everything else.
    """

    __slots__ = ("_cluster", "_held", "_rows", "_table")

    def __init__(self, cluster: Cluster, rows: Ints | None = None, held: bool = True) -> None:
        self._cluster = cluster
        self._table = cluster.table
        self._rows = rows
        self._held = held

    def _of(self, column: Column) -> Ints:
        rows = self._rows
        return column.values[: len(self._table.names)] if rows is None else column.values[rows]

    def __len__(self) -> int:
        return len(self._table.names if self._rows is None else self._rows)

    def __iter__(self) -> Iterator[NodeInfo]:
        rows = range(len(self)) if self._rows is None else self._rows.tolist()
        return (NodeInfo(self._cluster, row) for row in rows)

    def __getitem__(self, index: int) -> NodeInfo:
        rows = range(len(self)) if self._rows is None else self._rows
        return NodeInfo(self._cluster, int(rows[index]))

    @property
    def names(self) -> Sequence[str]:
        names = self._table.names
        return list(names if self._rows is None else map(names.__getitem__, self._rows.tolist()))

    @property
    def all(self) -> "Nodes":
        """Every node of the cluster, for rules that look beyond the candidates."""
        return self if self._rows is None else Nodes(self._cluster, None, self._held)

    def pick(self, values: NDArray[S]) -> NDArray[S]:
        """From an array over `nodes.all`, the entries of these nodes."""
        return values if self._rows is None else values[self._rows]

    def allocatable(self, resource: str) -> Ints:
        return self._of(self._table.allocatable.get(resource) or self._table.zeros)

    def requested(self, resource: str, *, non_zero: bool = False) -> Ints:
        """What the pods on each node request; for `pods`, how many there are.

        With `non_zero`, a container that names no cpu or memory counts as 100m or 200Mi.
        """
        return self._of(self._table.usage(resource, non_zero))

    def free(self, resource: str) -> Ints:
        """Allocatable less requested. Negative on an overfull node."""
        return self.allocatable(resource) - self.requested(resource)

    @property
    def unschedulable(self) -> Mask:
        return self._of(self._table.unschedulable).astype(bool)

    def has_name(self, names: Collection[str]) -> Mask:
        rows = self._table.rows
        mask = np.zeros(len(rows), bool)
        mask[[rows[name] for name in names if name in rows]] = True
        return self.pick(mask)

    def has_label(self, key: str, *values: str) -> Mask:
        """Whether each node has the label, with one of `values` if any are given."""
        column = self._table.label(key)
        if not values:
            return self.pick(column.census(len(self._table.names)).present.copy())
        wanted = np.zeros(len(column.distinct), bool)
        wanted[[column.index[value] for value in values if value in column.index]] = True
        return wanted[self._of(column)]

    def map_label(self, key: str, function: Callable[[str | None], Any]) -> NDArray[Any]:
        """`function` of each node's value for the label, or of None. Called once for each value."""
        column = self._table.label(key)
        return np.array([function(value) for value in column.distinct])[self._of(column)]

    def map_taints(self, function: Callable[[tuple[Taint, ...]], Any]) -> NDArray[Any]:
        """`function` of each node's taints. Called once for each distinct set of taints."""
        column = self._table.taints()
        return np.array([function(taints or ()) for taints in column.distinct])[self._of(column)]

    def matches(self, selector: Mapping[str, str] | NodeSelector | NodeSelectorTerm) -> Mask:
        """Whether each node has all these labels, or meets this part of a node affinity."""
        if isinstance(selector, NodeSelector):
            mask = np.zeros(len(self), bool)
            for term in selector.node_selector_terms:
                mask |= self.matches(term)
            return mask
        if not isinstance(selector, NodeSelectorTerm):
            return self._meet(equalities(selector))
        if not selector.well_formed:
            return np.zeros(len(self), bool)
        mask = self._meet(selector.match_expressions)
        for field in selector.match_fields:
            mask &= self.has_name(field.values) == (field.operator == "In")
        return mask

    def _meet(self, requirements: tuple[Requirement, ...]) -> Mask:
        mask = np.ones(len(self), bool)
        for each in requirements:
            if each.operator in ("Gt", "Lt"):
                mask &= self.map_label(each.key, each.accepts)
            elif each.operator in ("In", "Exists"):
                mask &= self.has_label(each.key, *each.values)
            else:
                mask &= ~self.has_label(each.key, *each.values)
        return mask

    def counts(self, counter: NodeCounter) -> Ints:
        return self.pick(counter._read(self._table))

    def count_pods(
        self,
        labels: Mapping[str, str] | tuple[Requirement, ...],
        namespaces: Collection[str] | None = None,
        *,
        terminating: bool = True,
    ) -> Ints:
        """How many pods on each node have these labels and are in one of these namespaces.

        The counts are kept up to date as pods come and go, so asking again is cheap.
        """
        selector = PodSelector(
            labels if isinstance(labels, tuple) else equalities(labels),
            None if namespaces is None else frozenset(namespaces),
        )
        count = self._cluster.counts.get(selector, terminating)
        if self._held or not count.held:
            return self.pick(count.total._read(self._table))
        return self.counts(count.total) - self.counts(count.held)

    def sum_by_label(self, key: str, values: Ints) -> Ints:
        """For each node, the sum of `values` over these nodes with its value of the label.

        A node without the label is in no domain, and gets 0.
        """
        column = self._table.label(key)
        if not column.shared and column.census(len(self._table.names)).complete:
            return np.array(values, np.int64)
        numbers, values = self._of(column), np.asarray(values)
        sums = np.zeros(len(column.distinct), np.int64)
        (some,) = values.astype(bool).nonzero()  # most nodes have no pod of a given group
        np.add.at(sums, numbers[some], values[some])
        sums[0] = 0
        return sums[numbers]

    def count_values(self, key: str, where: Mask | None = None) -> int:
        """How many different values of the label these nodes have, or those of them in `where`."""
        column = self._table.label(key)
        if self._rows is None and (where is None or np.count_nonzero(where) == len(where)):
            return column.census(len(self._table.names)).values
        numbers = self._of(column) if where is None else self._of(column)[where]
        if not column.shared:
            return int(np.count_nonzero(numbers))
        seen = np.zeros(len(column.distinct), bool)
        seen[numbers] = True
        return int(np.count_nonzero(seen[1:]))
