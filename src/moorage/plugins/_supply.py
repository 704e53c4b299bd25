"""Things that only some nodes can reach, such as volumes and devices.

Whether a node's volumes or devices can serve a pod is a small search, not arithmetic on columns.
So nodes that reach the same things form one *site*, each site's answer is kept, and an answer is
worked out again only after a thing that could alter it has changed.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.objects.node import Node
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement

T = TypeVar("T")
_Anchor = tuple[str, str]
"""A label's key and value. The key of a node's name is empty, and so are both for any node."""

_UNKNOWN = -1
_MAX_QUESTIONS = 256
_MAX_LOG = 8192
_MAX_NEW_GROUPS = 256


def only_node(name: str) -> NodeSelector:
    field = Requirement("metadata.name", "In", (name,))
    return NodeSelector((NodeSelectorTerm(match_fields=(field,)),))


def _anchors(selector: NodeSelector | None) -> Iterator[_Anchor]:
    """A node that the selector matches has at least one of these."""
    if selector is None:
        yield "", ""
        return
    for term in selector.node_selector_terms:
        names = [("", each.values) for each in term.match_fields if each.operator == "In"]
        labels = [(e.key, e.values) for e in term.match_expressions if e.operator == "In"]
        labels.sort(key=lambda each: not each[0].endswith(("hostname", "node")))
        key, values = next(iter(names + labels), ("", ("",)))
        yield from ((key, value) for value in values)


class _Group(Generic[T]):
    """The things that share a node selector."""

    __slots__ = ("order", "selector", "sites", "things")

    def __init__(self, selector: NodeSelector | None, order: int) -> None:
        self.selector = selector
        self.order = order
        self.things: dict[Hashable, T] = {}
        self.sites: list[int] = []


class _Answers:
    __slots__ = ("by_site", "seen")

    def __init__(self, seen: int) -> None:
        self.by_site: Ints = np.zeros(0, np.int64)
        self.seen = seen
        """How many of the changes it has taken into account."""


class Supply(Generic[T]):
    def __init__(self) -> None:
        self._groups: dict[NodeSelector | None, _Group[T]] = {}
        self._group_of: dict[Hashable, _Group[T]] = {}
        self._filed: dict[_Anchor, list[_Group[T]]] = {}
        self._forget_sites()

    def _forget_sites(self) -> None:
        self._site_of = NodeCounter()  # 0 until it is worked out
        self._sites: list[tuple[_Group[T], ...]] = [()]
        self._numbers: dict[tuple[_Group[T], ...], int] = {}
        self._new_groups: list[_Group[T]] = []
        self._answers: OrderedDict[Hashable, _Answers] = OrderedDict()
        self._log: list[tuple[_Group[T], T]] = []
        self._changes = 0

    def put(self, key: Hashable, thing: T, selector: NodeSelector | None) -> None:
        """A selector of None is every node."""
        self.drop(key)
        group = self._groups.get(selector)
        if group is None:
            if len(self._groups) > 2 * len(self._group_of) + 64:
                self._compact()
            group = self._groups[selector] = _Group(selector, len(self._groups))
            self._file(group)
            if self._site_of:
                self._new_groups.append(group)
        group.things[key] = thing
        self._group_of[key] = group
        self.touch(key)

    def drop(self, key: Hashable) -> None:
        if key in self._group_of:
            self.touch(key)
            del self._group_of.pop(key).things[key]

    def touch(self, key: Hashable) -> None:
        """Say that a thing was taken or freed, so that the answers resting on it are dropped."""
        if self._answers and (group := self._group_of.get(key)):
            self._log.append((group, group.things[key]))
            self._changes += 1
            if len(self._log) > 2 * _MAX_LOG:
                del self._log[:_MAX_LOG]

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        if old is not None and (new is None or old.labels != new.labels):
            self._site_of.add(old.name, -self._site_of[old.name])

    def at(self, node: NodeInfo) -> list[T]:
        return _things(self._reached_by(node))

    def ask(
        self,
        question: Hashable,
        nodes: Nodes,
        answer: Callable[[list[T]], int],
        concerns: Callable[[T], bool],
    ) -> Ints:
        """For each node, `answer` (0 or more) of the things that it reaches.

        Equal questions must have equal answers, which rest only on the things that concern them.
        """
        sites = self._sites_of(nodes)
        known = self._known(question, concerns)
        unknown = sites[known[sites] == _UNKNOWN]
        for site in np.unique(unknown).tolist() if len(unknown) > 1 else unknown.tolist():
            known[site] = answer(_things(self._sites[site]))
        return known[sites]

    def _known(self, question: Hashable, concerns: Callable[[T], bool]) -> Ints:
        answers = self._answers.pop(question, None)
        if answers is None or self._changes - answers.seen > len(self._log):
            answers = _Answers(self._changes)
        if (missing := len(self._sites) - len(answers.by_site)) > 0:
            answers.by_site = np.append(answers.by_site, np.full(missing, _UNKNOWN))
        stale = set()
        for group, thing in self._log[len(self._log) - (self._changes - answers.seen) :]:
            if group not in stale and concerns(thing):
                stale.add(group)
                answers.by_site[group.sites] = _UNKNOWN
        answers.seen = self._changes
        self._answers[question] = answers
        if len(self._answers) > _MAX_QUESTIONS:
            self._answers.popitem(last=False)
        return answers.by_site

    def _sites_of(self, nodes: Nodes) -> Ints:
        everyone = nodes.all
        if len(self._new_groups) > _MAX_NEW_GROUPS or len(self._sites) > 2 * len(everyone) + 64:
            self._compact()
        while self._new_groups:
            selector = self._new_groups.pop().selector
            reached = everyone.counts(self._site_of) > 0
            if selector is not None:
                reached &= everyone.matches(selector)
            for index in np.flatnonzero(reached).tolist():
                name = everyone[index].name
                self._site_of.add(name, -self._site_of[name])
        for index in np.flatnonzero(nodes.counts(self._site_of) == 0).tolist():
            node = nodes[index]
            self._site_of.add(node.name, self._number(node))
        return nodes.counts(self._site_of)

    def _number(self, node: NodeInfo) -> int:
        groups = self._reached_by(node)
        if groups not in self._numbers:
            self._numbers[groups] = len(self._sites)
            for group in groups:
                group.sites.append(len(self._sites))
            self._sites.append(groups)
        return self._numbers[groups]

    def _reached_by(self, node: NodeInfo) -> tuple[_Group[T], ...]:
        name, labels = node.name, node.labels
        found = {
            group
            for anchor in self._filed.keys() & (("", ""), ("", name), *labels.items())
            for group in self._filed[anchor]
            if group.selector is None or group.selector.matches(name, labels)
        }
        return tuple(sorted(found, key=lambda group: group.order))

    def _file(self, group: _Group[T]) -> None:
        for anchor in _anchors(group.selector):
            self._filed.setdefault(anchor, []).append(group)

    def _compact(self) -> None:
        """Start afresh, without the groups that have emptied."""
        self._groups = {key: group for key, group in self._groups.items() if group.things}
        self._filed = {}
        for order, group in enumerate(self._groups.values()):
            group.order, group.sites = order, []
            self._file(group)
        self._forget_sites()


def _things(groups: Sequence[_Group[T]]) -> list[T]:
    return [thing for group in groups for thing in group.things.values()]
