from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.counter import NodeCounter
from moorage.cluster.matching import PodSelector, SelectorIndex
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.affinity import PodAffinity, PodAffinityTerm
from moorage.objects.conversion import convert
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.objects.selectors import Requirement, meets

_NONE = PodAffinity()
_Requirements = tuple[Requirement, ...]
_Required = list[tuple[str, PodSelector | None]]
_TermKey = tuple[str, PodSelector, frozenset[str], _Requirements | None]


class Args(Strict, frozen=True):
    hard_pod_affinity_weight: Annotated[int, Meta(ge=0, le=100)] = 1
    ignore_preferred_terms_of_existing_pods: bool = False


class _OwnTerms(NamedTuple):
    """The topology key and selector of each term of a pending pod."""

    toward: _Required
    away: _Required
    preferred: list[tuple[str, PodSelector | None, int]]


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
        self._terms: dict[_TermKey, _PlacedTerm] = {}
        self._index: SelectorIndex[_PlacedTerm] = SelectorIndex()
        self._selected_namespaces: dict[_Requirements, frozenset[str]] = {}
        # Pods come in runs of one workload, and several hooks ask about each.
        self._last_asked: tuple[object, _OwnTerms] | None = None
        self._last_recorded: tuple[object, list[tuple[_TermKey, int | None]]] = None, []

    def object_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        self._selected_namespaces.clear()
        self._last_asked = None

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
        terms, everywhere = self._terms_of(pod), nodes.all
        own = [(key, _count(selector, everywhere)) for key, selector in terms.away]
        theirs = [
            (term.topology_key, everywhere.counts(term.forbidding))
            for term in self._about(pod)
            if term.forbidding
        ]
        alone = _unaccompanied(pod, terms.toward, everywhere)
        rejects: list[Reject] = []
        for mask, reason, evictable in (
            (alone, "didn't match pod affinity rules", False),
            (_near_any(own, everywhere), "didn't match pod anti-affinity rules", True),
            (
                _near_any(theirs, everywhere),
                "didn't satisfy existing pods anti-affinity rules",
                True,
            ),
        ):
            if mask is not None:
                mask = nodes.pick(mask)
                for earlier in rejects:
                    mask &= ~earlier.mask
                rejects.append(Reject(mask, f"node(s) {reason}", evictable))
        return rejects

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int | None:
        preferred = self._terms_of(pod).preferred
        if self._args.ignore_preferred_terms_of_existing_pods and not preferred:
            return None
        everywhere = nodes.all
        parts = []
        for key, selector, weight in preferred:
            counts = _count(selector, everywhere)
            parts.append((key, counts, counts * weight))
        for theirs in self._about(pod):
            if theirs.scoring:
                weights = everywhere.counts(theirs.weight)
                parts.append((theirs.topology_key, everywhere.counts(theirs.scoring), weights))
        if not parts or not any(
            np.count_nonzero(counts.astype(bool) & everywhere.has_label(key))
            for key, counts, _ in parts
        ):
            return None
        raw = nodes.pick(reduce(np.add, [everywhere.sum_by_label(key, w) for key, _, w in parts]))
        least, most = raw.min(), raw.max()
        # Dividing first, as kube-scheduler does, makes 29 of 100 come to 28.
        return (100.0 * ((raw - least) / (most - least))).astype(np.int64) if most > least else 0

    def _terms_of(self, pod: Pod) -> _OwnTerms:
        asked = pod.spec.affinity, pod.metadata.namespace
        if self._last_asked is None or self._last_asked[0] != asked:
            toward, away = _halves(pod)
            self._last_asked = (
                asked,
                _OwnTerms(
                    [(term.topology_key, self._selector(pod, term)) for term in toward.required],
                    [(term.topology_key, self._selector(pod, term)) for term in away.required],
                    [
                        (term.topology_key, self._selector(pod, term), w)
                        for term, w in _preferred(pod)
                    ],
                ),
            )
        return self._last_asked[1]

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

    def _about(self, pod: Pod) -> Sequence[_PlacedTerm]:
        """The terms of placed pods that match this pod."""
        return [
            term
            for term in self._index.matching(pod)
            if term.namespace_selector is None
            or pod.namespace in term.namespaces
            or meets(self._labels_of(pod.namespace), term.namespace_selector)
        ]

    def _labels_of(self, namespace: str) -> dict[str, str]:
        found = self.cluster.get(Namespace, namespace)
        return found.labels if found else {}

    def _record(self, pod: Pod, node: str, sign: int) -> None:
        asked = pod.spec.affinity, pod.metadata.namespace
        if self._last_recorded[0] != asked:
            self._last_recorded = asked, list(self._imposed(pod))
        for key, weight in self._last_recorded[1]:
            placed = self._terms.get(key)
            if placed is None:
                topology_key, selector, named, by_labels = key
                placed = self._terms[key] = _PlacedTerm(topology_key, named, by_labels)
                self._index.add(placed, selector)
            if weight is None:
                placed.forbidding.add(node, sign)
            else:
                placed.scoring.add(node, sign)
                placed.weight.add(node, sign * weight)
            if not placed.forbidding and not placed.scoring:
                self._index.discard(self._terms.pop(key))

    def _imposed(self, pod: Pod) -> Iterator[tuple[_TermKey, int | None]]:
        """The pod's terms that bear on later pods, each with its weight, or None if it forbids."""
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
            yield (term.topology_key, selector, named, by_labels), weight


def _halves(pod: Pod) -> tuple[PodAffinity, PodAffinity]:
    affinity = pod.spec.affinity
    if affinity is None:
        return _NONE, _NONE
    return affinity.pod_affinity or _NONE, affinity.pod_anti_affinity or _NONE


def _preferred(pod: Pod) -> Iterator[tuple[PodAffinityTerm, int]]:
    toward, away = _halves(pod)
    yield from ((each.pod_affinity_term, each.weight) for each in toward.preferred)
    yield from ((each.pod_affinity_term, -each.weight) for each in away.preferred)


def _count(selector: PodSelector | None, nodes: Nodes) -> Ints:
    return np.zeros(len(nodes), np.int64) if selector is None else nodes.count_pods(*selector)


def _unaccompanied(pod: Pod, terms: _Required, nodes: Nodes) -> Mask | None:
    """The nodes that fail required affinity. One placed pod must match all terms at once."""
    if not terms:
        return None
    known = [selector for _, selector in terms if selector is not None]
    if len(known) < len(terms):
        return np.ones(len(nodes), bool)
    limits = [each.namespaces for each in known if each.namespaces is not None]
    together = PodSelector(
        tuple(requirement for each in known for requirement in each.requirements),
        frozenset.intersection(*limits) if limits else None,
    )
    counts = nodes.count_pods(*together)
    near = np.array([nodes.sum_by_label(key, counts) > 0 for key, _ in terms])
    if not near.any() and together.matches(pod):  # the first of its group may go anywhere
        near = np.array([nodes.has_label(key) for key, _ in terms])
    return ~np.asarray(near.all(axis=0))


def _near_any(counts: list[tuple[str, Ints]], nodes: Nodes) -> Mask | None:
    mask = None
    for key, each in counts:
        near = nodes.sum_by_label(key, each).astype(bool)
        mask = near if mask is None else mask | near
    return mask
