"""A number for each node."""

from typing import final

import numpy as np

from moorage.cluster.columns import Ints, NodeTable

# Below this many nodes, filling an array on each read is cheap, and keeping one for each of
# thousands of counters is not.
_KEEP_ARRAY_FROM = 48


@final
class NodeCounter:
    """An integer for each node name, zero unless added to. Read it with `Nodes.counts`.

    A plugin keeps its own per-node state in these, from `pod_added` and `pod_removed`.
    """

    __slots__ = ("_array", "_counts", "_layout", "_table")

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._array: Ints | None = None
        self._table: NodeTable | None = None
        self._layout = -1

    def add(self, node: str, amount: int = 1) -> None:
        total = self._counts.get(node, 0) + amount
        if total:
            self._counts[node] = total
        else:
            self._counts.pop(node, None)
        if self._array is not None and self._table is not None:
            if self._layout != self._table.layout:
                self._array = None
            elif (row := self._table.rows.get(node)) is not None:
                self._array[row] = total

    def __getitem__(self, node: str) -> int:
        return self._counts.get(node, 0)

    def __len__(self) -> int:
        """How many nodes have a count other than zero."""
        return len(self._counts)

    def _read(self, table: NodeTable) -> Ints:
        array = self._array
        if array is None or self._table is not table or self._layout != table.layout:
            counts, size = self._counts, len(table.rows)
            array = np.zeros(size + 1, np.int64)  # names of no node land in the spare cell
            rows = table.rows
            array[[rows.get(name, size) for name in counts]] = list(counts.values())
            self._array = array if len(counts) >= _KEEP_ARRAY_FROM else None
            self._table, self._layout = table, table.layout
        view = array[:-1]
        view.flags.writeable = False
        return view
