"""A priority queue whose items can be moved or removed."""

from heapq import heapify, heappop, heappush
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Rank = tuple[Any, ...]


class Ranking(Generic[Item]):
    """Lowest rank first. Ranks are of one length, and different items have different ones.

    Moving an item leaves its old entry in the heap, to be skipped when it surfaces.
    """

    __slots__ = ("_heap", "ranks")

    def __init__(self) -> None:
        self._heap: list[tuple[Any, ...]] = []
        """Each entry is a rank's own values, which compare faster, then the rank and the item."""
        self.ranks: dict[Item, Rank] = {}

    def put(self, item: Item, rank: Rank) -> None:
        ranks = self.ranks
        if ranks.get(item) != rank:
            ranks[item] = rank
            heappush(self._heap, (*rank, rank, item))
            if len(self._heap) > 2 * len(ranks) + 16:
                self._heap = [(*rank, rank, item) for item, rank in ranks.items()]
                heapify(self._heap)

    def discard(self, item: Item) -> None:
        self.ranks.pop(item, None)
        if not self.ranks:
            self._heap.clear()

    def pop(self) -> Item:
        """Remove and return the first."""
        item = self.first()
        del self.ranks[heappop(self._heap)[-1]]
        return item

    def first(self) -> Item:
        """Raises IndexError if there is none."""
        heap, ranks = self._heap, self.ranks
        while True:
            item: Item = heap[0][-1]
            if ranks.get(item) is heap[0][-2]:
                return item
            heappop(heap)
