import math
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.matching import PodSelector, SelectorIndex
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.affinity import TopologySpreadConstraint
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.kinds import ReplicaSet, ReplicationController, Service, StatefulSet
from moorage.objects.meta import Object
from moorage.objects.node import HOSTNAME, ZONE
from moorage.objects.pod import Pod
from moorage.objects.selectors import Requirement, equalities, meets
from moorage.plugins.node_affinity import selected
from moorage.plugins.taint_toleration import repelled

S = TypeVar("S", np.bool_, np.int64, np.float64)

_HARD, _SOFT = "DoNotSchedule", "ScheduleAnyway"
_REASON = "node(s) didn't match pod topology spread constraints"
_SYSTEM_DEFAULTS = (
    TopologySpreadConstraint(3, HOSTNAME, _SOFT),
    TopologySpreadConstraint(5, ZONE, _SOFT),
)
_OWNERS = {
    (kind.API_VERSION, kind.KIND): kind for kind in (ReplicationController, ReplicaSet, StatefulSet)
}


class Args(Strict, frozen=True):
    defaulting_type: Literal["System", "List"] = "System"
    default_constraints: tuple[TopologySpreadConstraint, ...] = ()


class _Rule(NamedTuple):
    constraint: TopologySpreadConstraint
    selector: tuple[Requirement, ...] | None
    selects_pod: bool


class _Rules(NamedTuple):
    hard: list[_Rule]
    soft: list[_Rule]


class PodTopologySpread(PodPlugin):
    """Keeps a group of pods evenly spread over zones, hosts or any other label."""

    weight = 2
    reads = Reads(
        pod=[
            "namespace",
            "labels",
            "controller",
            "spec.topology_spread_constraints",
            "spec.node_selector",
            "node_affinity",
            "spec.tolerations",
        ],
        node=["labels", "taints", "pods"],
        kinds=[Service, ReplicationController, ReplicaSet, StatefulSet],
    )

    def __init__(self, **args: Any) -> None:
        parsed = convert(args, Args)
        _check(parsed)
        self._system = parsed.defaulting_type == "System"
        self._defaults = _SYSTEM_DEFAULTS if self._system else parsed.default_constraints
        self._services: SelectorIndex[tuple[str, tuple[Requirement, ...]]] = SelectorIndex()
        # Pods come in runs of one workload, and several hooks ask about each.
        self._last: tuple[object, _Rules] = None, _Rules([], [])

    def object_changed(self, old: Object | None, new: Object | None) -> None:
        self._last = None, _Rules([], [])
        if isinstance(old, Service) and old.spec.selector:
            self._services.discard((old.key, equalities(old.spec.selector)))
        if isinstance(new, Service) and new.spec.selector:
            selector = PodSelector(equalities(new.spec.selector), frozenset([new.namespace]))
            self._services.add((new.key, selector.requirements), selector)

    def applies_to(self, pod: Pod) -> bool:
        if pod.spec.topology_spread_constraints:
            return True
        return bool((pod.metadata.owner_references or self._services) and any(self._rules(pod)))

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject] | None:
        rules = self._rules(pod).hard
        if not rules:
            return None
        everywhere = nodes.all
        has_keys = _has_keys(rules, everywhere)
        rejects: list[Reject] = []
        for rule in rules:
            constraint, key = rule.constraint, rule.constraint.topology_key
            included = _included(pod, constraint, everywhere, has_keys)
            sums = everywhere.sum_by_label(key, _only(_count(pod, rule, everywhere), included))
            least = 0
            if everywhere.count_values(key, included) >= max(constraint.min_domains or 1, 1):
                least = int((sums if included is None else sums[included]).min())
            if has_keys is not None:
                unlabelled = _first_time(~nodes.has_label(key), rejects)
                rejects.append(Reject(unlabelled, f"{_REASON} (missing required label)"))
            skewed = nodes.pick(sums > least + constraint.max_skew - rule.selects_pod)
            rejects.append(Reject(_first_time(skewed, rejects), _REASON, True))
        return rejects

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int | None:
        rules = self._rules(pod).soft
        if not rules:
            return None
        everywhere = nodes.all
        # The system defaults must also work on nodes that have no zone.
        strict = bool(pod.spec.topology_spread_constraints) or not self._system
        has_keys = _has_keys(rules, everywhere) if strict else None
        judged = None if has_keys is None else nodes.pick(has_keys)
        count = len(nodes) if judged is None else int(np.count_nonzero(judged))
        if not count:
            return 0
        total: Any = None
        for rule in rules:
            key = rule.constraint.topology_key
            labelled = _has_keys([rule], everywhere)
            counts, size = _count(pod, rule, everywhere), count
            if key != HOSTNAME:
                own = _only(counts, _included(pod, rule.constraint, everywhere, has_keys))
                counts, size = everywhere.sum_by_label(key, own), nodes.count_values(key, judged)
                if not strict and labelled is not None:
                    blank = everywhere.has_label(key, "")  # one domain with the unlabelled
                    counts = counts + blank * own[~labelled].sum()
                    size += not nodes.pick(labelled).all() and not nodes.pick(blank).any()
            cost = counts.astype(float)
            cost *= math.log(size + 2)
            cost += rule.constraint.max_skew - 1.0
            cost = _only(cost, labelled)
            total = cost if total is None else np.add(total, cost, total)
        raw: Ints = (nodes.pick(total) + 0.5).astype(np.int64)
        among = raw if judged is None else raw[judged]
        least, most = int(among.min()), int(among.max())
        if most <= 0:
            return 100 if judged is None else 100 * judged
        return _only(100 * (most + least - raw) // most, judged)

    def _rules(self, pod: Pod) -> _Rules:
        meta, own = pod.metadata, pod.spec.topology_spread_constraints
        asked = own, meta.labels, meta.namespace, meta.owner_references
        if self._last[0] != asked:
            if own:
                rules = [_rule(pod, each, _own_selector(pod, each)) for each in own]
            else:
                selector = self._default_selector(pod)
                rules = [_rule(pod, each, selector) for each in self._defaults if selector]
            hard = [each for each in rules if each.constraint.when_unsatisfiable != _SOFT]
            self._last = asked, _Rules(hard, [each for each in rules if each not in hard])
        return self._last[1]

    def _default_selector(self, pod: Pod) -> tuple[Requirement, ...]:
        """What the pod's Services and its controller select."""
        found = [
            each
            for _, selector in sorted(self._services.matching(pod), key=lambda s: s[0])
            for each in selector
        ]
        reference = pod.controller
        if reference and (kind := _OWNERS.get((reference.api_version, reference.kind))):
            owner: Any = self.cluster.get(kind, reference.name, pod.namespace)
            selector = owner and owner.spec.selector
            if selector:
                found += (
                    equalities(selector) if isinstance(selector, dict) else selector.requirements
                )
        return tuple(dict.fromkeys(found))


def _rule(
    pod: Pod, constraint: TopologySpreadConstraint, selector: tuple[Requirement, ...] | None
) -> _Rule:
    return _Rule(constraint, selector, selector is not None and meets(pod.labels, selector))


def _own_selector(pod: Pod, constraint: TopologySpreadConstraint) -> tuple[Requirement, ...] | None:
    if constraint.label_selector is None:
        return None
    keyed = {key: pod.labels[key] for key in constraint.match_label_keys if key in pod.labels}
    return constraint.label_selector.requirements + equalities(keyed)


def _count(pod: Pod, rule: _Rule, nodes: Nodes) -> Ints:
    if not rule.selector:  # kube-scheduler counts nothing for an empty selector either
        return np.zeros(len(nodes), np.int64)
    return nodes.count_pods(rule.selector, [pod.namespace], terminating=False)


def _has_keys(rules: list[_Rule], nodes: Nodes) -> Mask | None:
    """Here and below, None stands for all nodes, which saves work on the usual cluster."""
    mask = nodes.has_label(rules[0].constraint.topology_key)
    for rule in rules[1:]:
        mask &= nodes.has_label(rule.constraint.topology_key)
    return None if np.count_nonzero(mask) == len(mask) else mask


def _included(
    pod: Pod, constraint: TopologySpreadConstraint, nodes: Nodes, mask: Mask | None
) -> Mask | None:
    if constraint.node_affinity_policy == "Honor" and (pod.spec.node_selector or pod.node_affinity):
        mask = _only(selected(pod, nodes), mask)
    if constraint.node_taints_policy == "Honor":
        mask = _only(~repelled(pod, nodes), mask)
    return mask


def _only(values: NDArray[S], mask: Mask | None) -> NDArray[S]:
    return values if mask is None else values * mask


def _first_time(mask: Mask, earlier: list[Reject]) -> Mask:
    """A node is reported for the first constraint that it fails."""
    for each in earlier:
        mask &= ~each.mask
    return mask


def _check(args: Args) -> None:
    if args.defaulting_type == "System" and args.default_constraints:
        raise InputError("defaultConstraints: set defaultingType to List to use them")
    seen = set()
    for index, each in enumerate(args.default_constraints):
        where = f"defaultConstraints[{index}]"
        if each.max_skew < 1 or not each.topology_key:
            raise InputError(f"{where}: needs a topologyKey and a maxSkew of at least 1")
        if each.when_unsatisfiable not in (_HARD, _SOFT):
            raise InputError(f"{where}.whenUnsatisfiable: must be {_HARD} or {_SOFT}")
        if each.label_selector is not None:
            raise InputError(f"{where}.labelSelector: remove it; each pod's own is worked out")
        if (each.topology_key, each.when_unsatisfiable) in seen:
            raise InputError(f"{where}: repeats an earlier constraint")
        seen.add((each.topology_key, each.when_unsatisfiable))
