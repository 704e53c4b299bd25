"""The nodes as columns: one array for each fact, with one row for each node that exists."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.objects.node import Node
from moorage.objects.quantity import MAX_REQUEST
from moorage.objects.size import Size

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Pods name label keys freely, and each key asked about costs a column.
_MAX_LABEL_COLUMNS = 512


class Column:
    """An array with room to grow."""

    __slots__ = ("_data", "cells", "values")

    def __init__(self, data: Ints) -> None:
        self._set(data)

    def _set(self, data: Ints) -> None:
        self._data = data
        self.cells = data.data  # three times as fast as NumPy for one element
        self.values = data.view()
        self.values.flags.writeable = False

    def resize(self, length: int) -> None:
        data = np.zeros(length, np.int64)
        data[: len(self._data)] = self._data
        self._set(data)


class Usage(Column):
    """Sums of requests. A sum too large to compute with is capped, and the rest kept aside."""

    __slots__ = ("_excess",)

    def __init__(self, data: Ints) -> None:
        super().__init__(data)
        self._excess: dict[int, int] = {}

    def add(self, row: int, amount: int) -> None:
        total = self.cells[row] + amount
        if self._excess:
            total += self._excess.pop(row, 0)
        if total > MAX_REQUEST:
            self._excess[row] = total - MAX_REQUEST
            total = MAX_REQUEST
        self.cells[row] = total


class Census(NamedTuple):
    present: Mask
    complete: bool
    """Whether every node has a value."""
    values: int
    """How many different ones they have."""


class Interned(Column):
    """Something hashable about each node, as an index into `distinct`. None is index 0."""

    __slots__ = ("_census", "_read", "distinct", "index", "shared")

    def __init__(self, read: Callable[[Node], Hashable], nodes: list[Node], length: int) -> None:
        super().__init__(np.zeros(length, np.int64))
        self._read = read
        self._census: Census | None = None
        self.distinct: list[Any] = [None]
        self.index: dict[Hashable, int] = {None: 0}
        self.shared = False
        """False only if no two nodes have the same value, as with host names."""
        for row, node in enumerate(nodes):
            self.update(row, node)

    def update(self, row: int, node: Node) -> None:
        value = self._read(node)
        number = self.index.get(value)
        if number is None:
            number = self.index[value] = len(self.distinct)
            self.distinct.append(value)
        elif number and number != self.cells[row]:
            self.shared = True
        self.cells[row] = number
        self._census = None

    def census(self, rows: int) -> Census:
        """Of the first `rows` rows, which are all that are in use."""
        if self._census is None or len(self._census.present) != rows:
            numbers = self.values[:rows]
            nodes = np.bincount(numbers, minlength=1)
            self._census = Census(numbers > 0, not nodes[0], int(np.count_nonzero(nodes[1:])))
        return self._census


class NodeTable:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.names: list[str] = []
        self.rows: dict[str, int] = {}
        self.layout = 0
        """Changes whenever rows are added or moved, or a resource gets its columns."""
        self.wider_levels: dict[str, tuple[str, ...]] = {}
        self._length = 16
        self.zeros = Column(self._blank())
        self.unschedulable = Column(self._blank())
        self.non_zero = {"cpu": Usage(self._blank()), "memory": Usage(self._blank())}
        # Only resources that some node has: a pod cannot make us allocate a column.
        self.allocatable = {"pods": Column(self._blank())}
        self.requested = {"pods": Usage(self._blank())}
        self._interned: dict[Hashable, Interned] = {}
        self.dense_counters: deque[Any] = deque()
        """The NodeCounters that keep an array over these rows, the oldest first."""

    def _blank(self) -> Ints:
        return np.zeros(self._length, np.int64)

    def _columns(self) -> Iterator[Column]:
        yield from (self.zeros, self.unschedulable)
        for group in (self.non_zero, self.allocatable, self.requested, self._interned):
            yield from group.values()

    def put(self, node: Node, allocatable: Mapping[str, int]) -> int:
        """Add or replace a node whose resources are all tracked, and return its row."""
        row = self.rows.get(node.name)
        if row is None:
            row = self.rows[node.name] = len(self.nodes)
            self.nodes.append(node)
            self.names.append(node.name)
            self.layout += 1
            if row == self._length:
                self._length *= 2
                for each in self._columns():
                    each.resize(self._length)
        self.nodes[row] = node
        self.unschedulable.cells[row] = node.spec.unschedulable
        for name, column in self.allocatable.items():
            column.cells[row] = allocatable.get(name, 0)
        for key, interned in list(self._interned.items()):
            interned.update(row, node)
            if len(interned.distinct) > 2 * len(self.nodes) + 64:
                del self._interned[key]  # mostly values that are gone; rebuilt when next needed
        return row

    def pop(self, name: str) -> None:
        """Remove a node by moving the last into its row. Neither may have any usage."""
        row = self.rows.pop(name)
        node, last = self.nodes.pop(), len(self.nodes)
        self.names.pop()
        if row != last:
            self.nodes[row], self.names[row], self.rows[node.name] = node, node.name, row
        for column in self._columns():
            column.cells[row] = column.cells[last]
            column.cells[last] = 0
        self.layout += 1

    def track(self, resource: str, requests: Iterable[tuple[int, int]]) -> None:
        """Start columns for a resource, given the row and amount of each existing request."""
        self.layout += 1
        self.allocatable[resource] = Column(self._blank())
        usage = self.requested[resource] = Usage(self._blank())
        for row, amount in requests:
            usage.add(row, amount)

    def usage(self, resource: str, non_zero: bool = False) -> Column:
        column = self.non_zero.get(resource) if non_zero else None
        return column or self.requested.get(resource) or self.zeros

    def cells(self, resource: str, non_zero: bool = False) -> tuple[memoryview, memoryview]:
        """What each row has of a resource, and what is requested there."""
        allocatable = self.allocatable.get(resource, self.zeros)
        return allocatable.cells.toreadonly(), self.usage(resource, non_zero).cells.toreadonly()

    def use(self, row: int, size: Size, sign: int) -> None:
        requested = self.requested
        requested["pods"].cells[row] += sign
        for name, amount in size.requests.items():
            if name in requested:
                requested[name].add(row, sign * amount)
        cpu, memory = size.non_zero
        self.non_zero["cpu"].add(row, sign * cpu)
        self.non_zero["memory"].add(row, sign * memory)

    def capacity(self) -> dict[str, int]:
        return {name: sum(each.cells) for name, each in self.allocatable.items()}

    def label(self, key: str) -> Interned:
        return self._interned.get(key) or self._intern(key, lambda node: node.labels.get(key))

    def domains(self, key: str) -> Interned:
        """As `label`, but that racks of one name in different blocks are different racks."""
        if not (above := self.wider_levels.get(key)):
            return self.label(key)
        path = key, *above

        def read(node: Node) -> Hashable:
            return tuple(map(node.labels.get, path)) if key in node.labels else None

        return self._interned.get(path) or self._intern(path, read)

    def taints(self) -> Interned:
        return self._interned.get(None) or self._intern(None, lambda n: n.spec.taints or None)

    def _intern(self, key: Hashable, read: Callable[[Node], Hashable]) -> Interned:
        if len(self._interned) >= _MAX_LABEL_COLUMNS:
            del self._interned[next(iter(self._interned))]
        column = self._interned[key] = Interned(read, self.nodes, self._length)
        return column
