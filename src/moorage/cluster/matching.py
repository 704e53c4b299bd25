"""Matching pods and selectors in both directions without scanning either."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from moorage.cluster.counter import NodeCounter
from moorage.cluster.placed import Placed
from moorage.objects.pod import Pod
from moorage.objects.selectors import Requirement, meets

T = TypeVar("T")
# A namespace, or None for any; a label's key and value, or two empty strings for any labels.
_Anchor = tuple[str | None, str, str]
_MAX_QUERIES = 16384


class PodSelector(NamedTuple):
    requirements: tuple[Requirement, ...]
    namespaces: frozenset[str] | None
    """None is every namespace."""

    def matches(self, pod: Pod) -> bool:
        meta = pod.metadata
        return (self.namespaces is None or meta.namespace in self.namespaces) and meets(
            meta.labels, self.requirements
        )


class SelectorIndex(Generic[T]):
    """Finds the selectors that match a pod. Each is filed under one label that it requires."""

    def __init__(self) -> None:
        self._filed: dict[_Anchor, dict[T, PodSelector]] = {}
        self._anchors: dict[T, list[_Anchor]] = {}
        # Pods come in runs of one workload, and several hooks ask about each.
        self._last: tuple[str, Mapping[str, str], list[T]] | None = None

    def __len__(self) -> int:
        return len(self._anchors)

    def add(self, item: T, selector: PodSelector) -> None:
        self._last = None
        namespaces = selector.namespaces
        namespace = next(iter(namespaces)) if namespaces and len(namespaces) == 1 else None
        choices: list[list[_Anchor]] = [
            [(namespace, each.key, value) for value in dict.fromkeys(each.values)]
            for each in selector.requirements
            if each.operator == "In" and each.key
        ]
        anchors = self._anchors[item] = min(
            choices or [[(namespace, "", "")]],
            key=lambda choice: sum(len(self._filed.get(anchor, ())) for anchor in choice),
        )
        for anchor in anchors:
            self._filed.setdefault(anchor, {})[item] = selector

    def discard(self, item: T) -> None:
        self._last = None
        for anchor in self._anchors.pop(item, ()):
            del self._filed[anchor][item]
            if not self._filed[anchor]:
                del self._filed[anchor]

    def matching(self, pod: Pod) -> Sequence[T]:
        filed, meta, last = self._filed, pod.metadata, self._last
        if not filed:
            return ()
        if last is not None and last[0] == meta.namespace and last[1] == meta.labels:
            return last[2]
        found: list[T] = []
        for key, value in (("", ""), *[each for each in meta.labels.items() if each[0]]):
            for anchor in ((meta.namespace, key, value), (None, key, value)):
                if anchor in filed:
                    found += [item for item, each in filed[anchor].items() if each.matches(pod)]
        self._last = meta.namespace, meta.labels, found
        return found


class Count:
    """How many pods on each node match a selector."""

    __slots__ = ("held", "terminating", "total")

    def __init__(self, terminating: bool) -> None:
        self.terminating = terminating
        self.total = NodeCounter()
        self.held = NodeCounter()

    def add(self, placed: Placed, sign: int) -> None:
        if self.terminating or placed.pod.metadata.deletion_timestamp is None:
            self.total.add(placed.node, sign)
            if placed.held:
                self.held.add(placed.node, sign)


class PodCounts:
    """Counts for the selectors recently asked about, kept up to date as pods come and go."""

    def __init__(self, pods: Mapping[str, Placed]) -> None:
        self._pods = pods
        self._counts: OrderedDict[tuple[PodSelector, bool], Count] = OrderedDict()
        self._selectors: SelectorIndex[Count] = SelectorIndex()
        # Label key, value, namespace. A key is indexed once a selector needs it; "" is all pods.
        self._by_label: dict[str, dict[str, dict[str, set[Placed]]]] = {}

    def update(self, placed: Placed, sign: int) -> None:
        if self._counts:
            for count in self._selectors.matching(placed.pod):
                count.add(placed, sign)
            for key in self._by_label.keys() & {"", *placed.pod.metadata.labels}:
                self._index(key, placed, sign)

    def get(self, selector: PodSelector, terminating: bool) -> Count:
        query = selector, terminating
        count = self._counts.get(query)
        if count is not None:
            self._counts.move_to_end(query)
            return count
        if len(self._counts) >= _MAX_QUERIES:
            self._selectors.discard(self._counts.popitem(last=False)[1])
        count = self._counts[query] = Count(terminating)
        self._selectors.add(count, selector)
        for placed in self._candidates(selector):
            if selector.matches(placed.pod):
                count.add(placed, 1)
        return count

    def _candidates(self, selector: PodSelector) -> Iterator[Placed]:
        choices = [
            self._having(each.key, set(each.values), selector.namespaces)
            for each in selector.requirements
            if each.operator == "In" and each.key
        ] or [self._having("", [""], selector.namespaces)]
        for pods in min(choices, key=lambda choice: sum(map(len, choice))):
            yield from pods

    def _having(
        self, key: str, values: Iterable[str], namespaces: frozenset[str] | None
    ) -> list[set[Placed]]:
        if key not in self._by_label:
            self._by_label[key] = {}
            for placed in self._pods.values():
                if not key or key in placed.pod.metadata.labels:
                    self._index(key, placed, 1)
        found = []
        for value in values:
            by_namespace = self._by_label[key].get(value, {})
            names = by_namespace.keys() if namespaces is None else by_namespace.keys() & namespaces
            found += [by_namespace[name] for name in names]
        return found

    def _index(self, key: str, placed: Placed, sign: int) -> None:
        meta = placed.pod.metadata
        by_value, value = self._by_label[key], meta.labels[key] if key else ""
        if sign > 0:
            by_value.setdefault(value, {}).setdefault(meta.namespace, set()).add(placed)
            return
        by_namespace = by_value[value]
        by_namespace[meta.namespace].remove(placed)
        if not by_namespace[meta.namespace]:
            del by_namespace[meta.namespace]
            if not by_namespace:
                del by_value[value]
