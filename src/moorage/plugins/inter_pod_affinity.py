from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.counter import NodeCounter
from moorage.cluster.matching import PodSelector, SelectorIndex
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict, convert
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.affinity import PodAffinity, PodAffinityTerm
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.objects.selectors import Requirement, meets

_NONE = PodAffinity()
_Requirements = tuple[Requirement, ...]


class Args(Strict, frozen=True):
    hard_pod_affinity_weight: Annotated[int, Meta(ge=0, le=100)] = 1
    ignore_preferred_terms_of_existing_pods: bool = False


@dataclass(eq=False)
class _PlacedTerm:
    """A term that placed pods have, and for each node what those pods make of it."""

    topology_key: str
    namespaces: frozenset[str]
    namespace_selector: _Requirements | None
    forbidding: NodeCounter = field(default_factory=NodeCounter)
    scoring: NodeCounter = field(default_factory=NodeCounter)
    weight: NodeCounter = field(default_factory=NodeCounter)


class InterPodAffinity(PodPlugin):
    """Keeps pods with or away from other pods, by their own terms and by those of placed pods."""

    weight = 2
    reads = Reads(
        pod=["namespace", "labels", "spec.affinity"], node=["labels", "pods"], kinds=[Namespace]
    )

    def __init__(self, **args: Any) -> None:
        self._args = convert(args, Args)
        self._terms: dict[object, _PlacedTerm] = {}
        self._index: SelectorIndex[_PlacedTerm] = SelectorIndex()
        self._selected_namespaces: dict[_Requirements, frozenset[str]] = {}

    def object_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        self._selected_namespaces.clear()

    def pod_added(self, pod: Pod, node: str) -> None:
        if pod.spec.affinity:
            self._record(pod, node, 1)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if pod.spec.affinity:
            self._record(pod, node, -1)

    def applies_to(self, pod: Pod) -> bool:
        affinity = pod.spec.affinity
        if affinity and (affinity.pod_affinity or affinity.pod_anti_affinity):
            return True
        return bool(self._terms and self._about(pod))

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        toward, away = _halves(pod)
        everywhere = nodes.all
        own = [(term.topology_key, self._count(pod, term, everywhere)) for term in away.required]
        theirs = [
            (term.topology_key, everywhere.counts(term.forbidding))
            for term in self._about(pod)
            if term.forbidding
        ]
        alone = nodes.pick(self._unaccompanied(pod, toward.required, everywhere))
        near = nodes.pick(_near_any(own, everywhere)) & ~alone
        unwelcome = nodes.pick(_near_any(theirs, everywhere)) & ~(alone | near)
        return [
            Reject(alone, "node(s) didn't match pod affinity rules"),
            Reject(near, "node(s) didn't match pod anti-affinity rules", evictable=True),
            Reject(unwelcome, "node(s) didn't satisfy existing pods anti-affinity rules", True),
        ]

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int | None:
        preferred = list(_preferred(pod))
        if self._args.ignore_preferred_terms_of_existing_pods and not preferred:
            return None
        everywhere = nodes.all
        parts = []
        for term, weight in preferred:
            counts = self._count(pod, term, everywhere)
            parts.append((term.topology_key, counts, counts * weight))
        for theirs in self._about(pod):
            if theirs.scoring:
                weights = everywhere.counts(theirs.weight)
                parts.append((theirs.topology_key, everywhere.counts(theirs.scoring), weights))
        if not any(counts[everywhere.has_label(key)].any() for key, counts, _ in parts):
            return None
        raw = nodes.pick(np.sum([everywhere.sum_by_label(key, w) for key, _, w in parts], axis=0))
        least, most = raw.min(), raw.max()
        # Dividing first, as kube-scheduler does, makes 29 of 100 come to 28.
        return (100.0 * ((raw - least) / (most - least))).astype(np.int64) if most > least else 0

    def _unaccompanied(self, pod: Pod, terms: tuple[PodAffinityTerm, ...], nodes: Nodes) -> Mask:
        """The nodes that fail required affinity. One placed pod must match all terms at once."""
        if not terms:
            return np.zeros(len(nodes), bool)
        selectors = [self._selector(pod, term) for term in terms]
        known = [each for each in selectors if each is not None]
        if len(known) < len(terms):
            return np.ones(len(nodes), bool)
        limits = [each.namespaces for each in known if each.namespaces is not None]
        together = PodSelector(
            tuple(requirement for each in known for requirement in each.requirements),
            frozenset.intersection(*limits) if limits else None,
        )
        counts = nodes.count_pods(*together)
        near = np.array([nodes.sum_by_label(term.topology_key, counts) > 0 for term in terms])
        if not near.any() and together.matches(pod):  # the first of its group may go anywhere
            near = np.array([nodes.has_label(term.topology_key) for term in terms])
        return ~np.asarray(near.all(axis=0))

    def _count(self, pod: Pod, term: PodAffinityTerm, nodes: Nodes) -> Ints:
        selector = self._selector(pod, term)
        return np.zeros(len(nodes), np.int64) if selector is None else nodes.count_pods(*selector)

    def _selector(self, pod: Pod, term: PodAffinityTerm) -> PodSelector | None:
        if term.label_selector is None:
            return None
        namespaces: frozenset[str] | None
        if term.namespace_selector is None:
            namespaces = frozenset(term.namespaces or [pod.namespace])
        elif term.namespace_selector.matches({}):
            namespaces = None  # as in kube-scheduler, even if it is NotIn or DoesNotExist
        else:
            namespaces = self._select(term.namespace_selector.requirements) | set(term.namespaces)
        return PodSelector(term.label_selector.requirements, namespaces)

    def _select(self, selector: _Requirements) -> frozenset[str]:
        if selector not in self._selected_namespaces:
            if len(self._selected_namespaces) > 4096:
                self._selected_namespaces.clear()
            self._selected_namespaces[selector] = frozenset(
                each.name for each in self.cluster.list(Namespace) if meets(each.labels, selector)
            )
        return self._selected_namespaces[selector]

    def _about(self, pod: Pod) -> list[_PlacedTerm]:
        """The terms of placed pods that match this pod."""
        terms = self._index.matching(pod)
        if not terms:
            return terms
        namespace = self.cluster.get(Namespace, pod.namespace)
        labels = namespace.labels if namespace else {}
        return [
            term
            for term in terms
            if term.namespace_selector is None
            or pod.namespace in term.namespaces
            or meets(labels, term.namespace_selector)
        ]

    def _record(self, pod: Pod, node: str, sign: int) -> None:
        toward, away = _halves(pod)
        terms: list[tuple[PodAffinityTerm, int | None]] = [(each, None) for each in away.required]
        terms += _preferred(pod)
        if hard_weight := self._args.hard_pod_affinity_weight:
            terms += [(each, hard_weight) for each in toward.required]
        for term, weight in terms:
            if term.label_selector is None:
                continue
            by_labels = term.namespace_selector.requirements if term.namespace_selector else None
            named = frozenset(term.namespaces or ([pod.namespace] if by_labels is None else []))
            selector = PodSelector(
                term.label_selector.requirements, named if by_labels is None else None
            )
            key = term.topology_key, selector, named, by_labels
            placed = self._terms.get(key)
            if placed is None:
                placed = self._terms[key] = _PlacedTerm(term.topology_key, named, by_labels)
                self._index.add(placed, selector)
            if weight is None:
                placed.forbidding.add(node, sign)
            else:
                placed.scoring.add(node, sign)
                placed.weight.add(node, sign * weight)
            if not placed.forbidding and not placed.scoring:
                self._index.discard(self._terms.pop(key))


def _halves(pod: Pod) -> tuple[PodAffinity, PodAffinity]:
    affinity = pod.spec.affinity
    if affinity is None:
        return _NONE, _NONE
    return affinity.pod_affinity or _NONE, affinity.pod_anti_affinity or _NONE


def _preferred(pod: Pod) -> Iterator[tuple[PodAffinityTerm, int]]:
    toward, away = _halves(pod)
    yield from ((each.pod_affinity_term, each.weight) for each in toward.preferred)
    yield from ((each.pod_affinity_term, -each.weight) for each in away.preferred)


def _near_any(counts: list[tuple[str, Ints]], nodes: Nodes) -> Mask:
    mask = np.zeros(len(nodes), bool)
    for key, each in counts:
        mask |= nodes.sum_by_label(key, each) > 0
    return mask
