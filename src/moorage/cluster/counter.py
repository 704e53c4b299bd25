"""A number for each node."""

from typing import final

import numpy as np

from moorage.cluster.columns import Ints, NodeTable

# There may be a counter for each of thousands of workloads, so only the latest keep an array.
_MAX_ARRAYS = 1024
_NO_CELLS = memoryview(b"")


@final
class NodeCounter:
    """An integer for each node name, zero unless added to. Read it with `Nodes.counts`.

    A plugin keeps its own per-node state in these, from `pod_added` and `pod_removed`.
    """

    __slots__ = ("_array", "_cells", "_counts", "_layout", "_table")

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._array: Ints | None = None
        self._cells = _NO_CELLS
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
                self._drop_array()
            elif (row := self._table.rows.get(node)) is not None:
                self._cells[row] = total

    def __getitem__(self, node: str) -> int:
        return self._counts.get(node, 0)

    def __len__(self) -> int:
        """How many nodes have a count other than zero."""
        return len(self._counts)

    def _read(self, table: NodeTable) -> Ints:
        if self._array is None or self._table is not table or self._layout != table.layout:
            table.dense_counters.append(self)
            if len(table.dense_counters) > _MAX_ARRAYS:
                table.dense_counters.popleft()._drop_array()
            counts, rows, size = self._counts, table.rows, len(table.rows)
            array = np.zeros(size + 1, np.int64)  # names of no node land in the spare cell
            array[[rows.get(name, size) for name in counts]] = list(counts.values())
            self._cells, self._array = array.data, array[:-1]
            self._array.flags.writeable = False
            self._table, self._layout = table, table.layout
        return self._array

    def _drop_array(self) -> None:
        self._array, self._cells = None, _NO_CELLS
