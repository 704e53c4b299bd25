"""Finds the node that comes nearest to taking a pod, and what stands between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from moorage.cluster.columns import Mask
from moorage.cluster.state import Cluster
from moorage.engine.view import Probe, Rejection, View, Want
from moorage.explain.changes import (
    AddNodes,
    Change,
    Remove,
    Request,
    Tolerate,
    Uncordon,
    show_taint,
)
from moorage.explain.new_nodes import CORDON
from moorage.framework.profile import FIT
from moorage.objects.affinity import Toleration
from moorage.objects.kinds import Namespace
from moorage.objects.node import HOSTNAME, ZONE, Node, Taint
from moorage.objects.pod import Pod
from moorage.objects.quantity import format_amount
from moorage.plugins.inter_pod_affinity import REPELLED, TOO_NEAR

_KINDS_OF_NODE_TRIED = 3
# What a new node does not inherit from its model. Anti-affinity may be by zone; a trial tells.
_GONE_ON_A_NEW_NODE = (
    FIT,
    "NodePorts",
    "NodeUnschedulable",
    "NodeResourceTopology",
    "DynamicResources",
)
_GROWING = (ZONE, "topology.kubernetes.io/region")
_FAR = 1000.0


class NearMiss(msgspec.Struct, frozen=True):
    node: str
    reasons: list[str]


@dataclass(frozen=True)
class Survey:
    nearest: NearMiss | None = None
    proposals: Sequence[tuple[Change, ...]] = ()


def survey(view: View, probe: Probe, want: Want) -> Survey:
    if not len(probe.nodes):
        return Survey()
    search = _Search(view.cluster, probe, want)
    proposals = [each for row in search.closest_rows() if (each := search.changes_for(row))]
    proposals += search.new_nodes()
    return Survey(search.near_miss(), [*search.cut_to_a_node(), *proposals])


class _Search:
    def __init__(self, cluster: Cluster, probe: Probe, want: Want) -> None:
        self._cluster, self._probe, self._want = cluster, probe, want
        self._nodes = nodes = probe.nodes
        self._pod = probe.stuck.pod
        self._count, self._missing = want.count, max(want.count - len(probe.rows), 1)
        self._needs, self._free_before = probe.needs, probe.free_before
        self._objections: list[tuple[Rejection, Mask]] = []
        # Distance: 1 for each rule broken, and for each resource the share that is lacking.
        self._distance = np.zeros(len(nodes))
        for rejection in probe.objections:
            mask = np.zeros(len(nodes), bool)
            mask[rejection.rows] = True
            self._objections.append((rejection, mask))
            self._distance += mask * (rejection.step.name != FIT)
        for name, amount in self._needs.items():
            self._distance += np.clip(1 - nodes.free(name) / amount, 0, 1)
            self._distance += 1.5 * (nodes.allocatable(name) == 0)
        if probe.domain is not None:
            self._distance += ~probe.domain * _FAR
        repelled = any(rejection.reason == REPELLED for rejection, _ in self._objections)
        self._repellers = _repellers(cluster, self._pod) if repelled else {}

    def near_miss(self) -> NearMiss | None:
        probe, names = self._probe, self._nodes.names
        if not probe.rows:
            row = int(self._distance.argmin())
            return NearMiss(names[row], reasons) if (reasons := self.reasons(row)) else None
        if (fitting := len(probe.rows)) >= self._count:
            return None  # each pod has a node, and it is the group that does not fit
        key, last = self._want.required, probe.rows[-1]
        noun = "members" if probe.stuck.gang else "pods"
        fit = f"{fitting} of its {self._count} {noun} fit{'s' * (fitting == 1)}"
        fit += f" in {key} {self._node(last).labels[key]}" if probe.domain is not None else ""
        # What is left of a node that its own pods have filled says nothing.
        distance = self._distance.copy()
        distance[list(probe.rows)] = _FAR
        row = int(distance.argmin())
        if distance[row] >= _FAR or any(not each.evictable.all() for each in self.against(row)):
            return NearMiss(names[last], [fit])
        return NearMiss(names[row], [*self.reasons(row), fit])

    def against(self, row: int) -> list[Rejection]:
        return [rejection for rejection, mask in self._objections if mask[row]]

    def closest_rows(self) -> list[int]:
        """The nearest node, then the nearest of those with other objections against them."""
        left, rows = np.ones(len(self._nodes), bool), list[int]()
        while left.any() and len(rows) < _KINDS_OF_NODE_TRIED:
            rows.append(int(np.where(left, self._distance, np.inf).argmin()))
            differs = np.zeros(len(left), bool)
            for _, mask in self._objections:
                differs |= mask != mask[rows[-1]]
            left &= differs
        return rows

    def reasons(self, row: int) -> list[str]:
        node, found = self._node(row), []
        for name, free in self._short(row).items():
            need, has = (format_amount(name, n) for n in (self._needs[name], free))
            found.append(
                "no slot for a pod" if name == "pods" else f"{has} {name} free of {need} needed"
            )
        for rejection in self.against(row):
            plugin, details = rejection.step.name, []
            if plugin == "TaintToleration":
                details = [f"the taint {show_taint(each)}" for each in self._untolerated(node)]
            elif plugin == "NodeAffinity":
                details = [f"no label {key}={value}" for key, value in self._unmet(node).items()]
            elif plugin == "NodeUnschedulable":
                details = ["cordoned"]
            elif rejection.reason == REPELLED:
                details = [
                    f"the anti-affinity of pod {other} keeps it off {key}={value}"
                    for (key, value), other in self._repellers.items()
                    if node.labels.get(key) == value
                ]
            if plugin != FIT:
                found += details or [rejection.reason.removeprefix("node(s) ")]
        return list(dict.fromkeys(found))

    def changes_for(self, row: int) -> tuple[Change, ...]:
        """What the pod would have to give up to go on this node, if that can be said."""
        changes = self._concessions(row, on_new_node=False)
        if changes is None:
            return ()
        for name, free in self._short(row).items():
            most = free if self._count == 1 else self._most_for_all(name, row)
            smaller = (
                []
                if name == "pods"
                else Request.if_useful(name, self._needs[name], most, self._count)
            )
            if not smaller:
                return ()
            changes += smaller
        return tuple(changes)

    def new_nodes(self) -> Iterator[tuple[Change, ...]]:
        """More nodes like one that could hold the pod if it were empty."""
        nodes = self._nodes
        distance = self._distance / _FAR / 100
        for rejection, mask in self._objections:
            if rejection.step.name not in _GONE_ON_A_NEW_NODE:
                distance = distance + mask * (0.5 if rejection.evictable.all() else 1)
        distance = np.where(self._closed_to_new_nodes(), np.inf, distance)
        for name, amount in self._needs.items():
            distance = np.where(nodes.allocatable(name) >= amount, distance, np.inf)
        row = int(distance.argmin())
        changes = self._concessions(row, on_new_node=True) if distance[row] < np.inf else None
        if changes is not None and (each := self._slots_when_new(row)):
            yield from ((*changes, more) for more in self._nodes_like(row, each))

    def _nodes_like(self, row: int, slots: int) -> Iterator[AddNodes]:
        """A zone can grow. A rack cannot, but there can be another that is no larger."""
        name, key = self._nodes.names[row], self._want.required
        if key in ("", *_GROWING):
            yield AddNodes(name, -(-self._missing // slots))
        elif key in self._node(row).labels and not self._want.anchors:
            largest = self._nodes.sum_by_label(key, np.ones(len(self._nodes), np.int64)).max()
            if (count := -(-self._count // slots)) <= largest:
                yield AddNodes(name, count, "" if key == HOSTNAME else key)

    def cut_to_a_node(self) -> Iterator[tuple[Change, ...]]:
        """For a pod that is larger than any node, the size of the one that comes nearest."""
        large = np.ones(len(self._nodes), bool)
        for name, amount in self._needs.items():
            large &= self._nodes.allocatable(name) >= amount
        if large.any() and self._slots_when_new(
            int(np.where(large, self._distance, np.inf).argmin())
        ):
            return
        lacking = self._distance / _FAR / 100 + self._closed_to_new_nodes()
        for name, amount in self._needs.items():
            lacking = lacking + np.clip(1 - self._nodes.allocatable(name) / amount, 0, 1)
        room = self._room_when_new(int(lacking.argmin()))
        cuts = [
            [Request(name, format_amount(name, room[name]))]
            if 0 < amount <= 10 * room[name]
            else []
            for name, amount in self._needs.items()
            if room[name] < amount
        ]
        if cuts and all(cuts):
            yield tuple(cut for [cut] in cuts)

    def _closed_to_new_nodes(self) -> Mask:
        """A new node is in its model's zone, so pods that bar the one bar the other."""
        closed = np.zeros(len(self._nodes), bool)
        for key in {key for key, _ in self._repellers} - {HOSTNAME}:
            closed |= self._nodes.has_label(key, *(v for k, v in self._repellers if k == key))
        return closed

    def _node(self, row: int) -> Node:
        return self._nodes[row].node

    def _short(self, row: int) -> dict[str, int]:
        free = {name: max(self._nodes[row].free(name), 0) for name in self._needs}
        return {name: free[name] for name, amount in self._needs.items() if free[name] < amount}

    def _untolerated(self, node: Node) -> list[Taint]:
        hard = [each for each in node.spec.taints if each.effect != "PreferNoSchedule"]
        return [each for each in hard if each.key != CORDON and not self._pod.tolerates(each)]

    def _unmet(self, node: Node) -> dict[str, str]:
        selector = self._pod.spec.node_selector
        return {key: value for key, value in selector.items() if node.labels.get(key) != value}

    def _concessions(self, row: int, *, on_new_node: bool) -> list[Change] | None:
        """The changes that answer each objection but the size. None if one has no answer."""
        changes: list[Change] = []
        for rejection in self.against(row):
            plugin = rejection.step.name
            fresh = plugin in _GONE_ON_A_NEW_NODE or rejection.evictable.all()
            if plugin == FIT or (on_new_node and fresh):
                continue
            answers = self._answers(rejection, self._node(row))
            if answers is None:
                return None
            changes += answers
        return list(dict.fromkeys(changes))

    def _answers(self, rejection: Rejection, node: Node) -> Sequence[Change] | None:
        match rejection.step.name:
            case "NodeUnschedulable":
                return [Uncordon(node.name)]
            case "TaintToleration":
                return [Tolerate(_toleration(each)) for each in self._untolerated(node)]
            case "NodeAffinity":
                return [*_leaving_affinity(self._pod, node), *self._leaving_selector(node)] or None
            case "NodePorts":
                return [Remove("spec.containers[].ports[].hostPort")]
            case "PodTopologySpread" if self._pod.spec.topology_spread_constraints:
                return [Remove("spec.topologySpreadConstraints")]
            case "InterPodAffinity" if rejection.reason != REPELLED:
                if rejection.reason == TOO_NEAR:
                    return [Remove("spec.affinity.podAntiAffinity")]
                return [Remove("spec.affinity.podAffinity")]
        return None

    def _leaving_selector(self, node: Node) -> list[Change]:
        return [Remove("spec.nodeSelector", key) for key in self._unmet(node)]

    def _most_for_all(self, name: str, row: int) -> int:
        """The largest request with which all the pods fit on nodes that are no worse than this."""
        usable = np.ones(len(self._nodes), bool)
        for rejection, mask in self._objections:
            if rejection.step.name != FIT and not mask[row]:
                usable &= ~mask
        free = self._free_before[name][usable]
        low, high = 0, self._needs[name]
        while high - low > 1:
            middle = (low + high) // 2
            fits = np.minimum(free // middle, self._count).sum() >= self._count
            low, high = (middle, high) if fits else (low, middle)
        return low

    def _slots_when_new(self, row: int) -> int:
        room = self._room_when_new(row)
        return min((room[name] // amount for name, amount in self._needs.items()), default=1)

    def _room_when_new(self, row: int) -> dict[str, int]:
        node = self._nodes[row]
        daemons = [pod for pod in node.pods if pod.belongs_to_its_node]

        def room(name: str) -> int:
            taken = sum(1 if name == "pods" else pod.requests.get(name, 0) for pod in daemons)
            return max(node.allocatable(name) - taken, 0)

        return {name: room(name) for name in self._needs}


def _repellers(cluster: Cluster, pod: Pod) -> dict[tuple[str, str], str]:
    """By topology key and value, a placed pod whose anti-affinity keeps `pod` out of there."""
    namespace = cluster.get(Namespace, pod.namespace)
    found: dict[tuple[str, str], str] = {}
    for placed in cluster.pods.values():
        other, affinity = placed.pod, placed.pod.spec.affinity
        if affinity is None or affinity.pod_anti_affinity is None:
            continue
        labels = cluster.table.nodes[cluster.table.rows[placed.node]].labels
        for term in affinity.pod_anti_affinity.required:
            selector = term.namespace_selector
            named = term.namespaces or (() if selector else (other.namespace,))
            selected = selector and selector.matches(namespace.labels if namespace else {})
            applies = term.label_selector and term.label_selector.matches(pod.labels)
            if applies and (pod.namespace in named or selected) and term.topology_key in labels:
                found.setdefault((term.topology_key, labels[term.topology_key]), other.key)
    return found


def _leaving_affinity(pod: Pod, node: Node) -> list[Change]:
    required = pod.node_affinity and pod.node_affinity.required
    met = not required or required.matches(node.name, node.labels)
    return [] if met else [Remove("spec.affinity.nodeAffinity")]


def _toleration(taint: Taint) -> Toleration:
    return Toleration(taint.key, "Equal" if taint.value else "Exists", taint.value, taint.effect)
