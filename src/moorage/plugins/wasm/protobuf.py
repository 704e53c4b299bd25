"""Pods and nodes as core/v1 protobuf messages, with the fields that scheduling reads.

Guests hold every field as a pointer, and follow without a check those that Kubernetes always
writes. So those are written here too, even if they are false, empty, or not read by Moorage.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from moorage.objects import affinity, container, meta, node, pod, pod_parts, selectors

_META = {"metadata": 1, "spec": 2, "status": 3}
_FIELDS: dict[type, dict[str, int]] = {
    pod.Pod: _META,
    node.Node: _META,
    meta.ObjectMeta: {"name": 1, "namespace": 3, "uid": 5, "resource_version": 6, "generation": 7}
    | {"creation_timestamp": 8, "deletion_timestamp": 9, "labels": 11, "annotations": 12}
    | {"owner_references": 13},
    meta.OwnerReference: {"kind": 1, "name": 3, "uid": 4, "api_version": 5, "controller": 6},
    pod_parts.PodSpec: {"containers": 2, "termination_grace_period_seconds": 4, "node_selector": 7}
    | {"active_deadline_seconds": 5, "node_name": 10, "host_network": 11, "affinity": 18}
    | {"scheduler_name": 19, "init_containers": 20, "tolerations": 22, "priority_class_name": 24}
    | {"priority": 25, "runtime_class_name": 29, "preemption_policy": 31, "overhead": 32}
    | {"topology_spread_constraints": 33, "resources": 40},
    pod_parts.PodStatus: {"phase": 1, "start_time": 7, "qos_class": 9, "nominated_node_name": 11},
    container.Container: {"name": 1, "image": 2, "ports": 6, "resources": 8, "restart_policy": 24},
    container.ContainerPort: {"host_port": 2, "container_port": 3, "protocol": 4} | {"host_ip": 5},
    container.ResourceRequirements: {"limits": 1, "requests": 2},
    affinity.Toleration: {"key": 1, "operator": 2, "value": 3, "effect": 4},
    affinity.Affinity: {"node_affinity": 1, "pod_affinity": 2, "pod_anti_affinity": 3},
    affinity.NodeAffinity: {"required": 1, "preferred": 2},
    affinity.PreferredSchedulingTerm: {"weight": 1, "preference": 2},
    affinity.PodAffinity: {"required": 1, "preferred": 2},
    affinity.WeightedPodAffinityTerm: {"weight": 1, "pod_affinity_term": 2},
    affinity.PodAffinityTerm: {"label_selector": 1, "namespaces": 2, "topology_key": 3}
    | {"namespace_selector": 4},
    affinity.TopologySpreadConstraint: {"max_skew": 1, "topology_key": 2, "when_unsatisfiable": 3}
    | {"label_selector": 4, "min_domains": 5},
    selectors.LabelSelector: {"match_labels": 1, "match_expressions": 2},
    selectors.NodeSelector: {"node_selector_terms": 1},
    selectors.NodeSelectorTerm: {"match_expressions": 1, "match_fields": 2},
    selectors.Requirement: {"key": 1, "operator": 2, "values": 3},
    node.NodeSpec: {"unschedulable": 4, "taints": 5},
    node.Taint: {"key": 1, "value": 2, "effect": 3},
    node.NodeStatus: {"capacity": 1, "allocatable": 2, "images": 8},
    node.ContainerImage: {"names": 1, "size_bytes": 2},
}
_UNLESS_EMPTY = frozenset(
    ("controller", "runtime_class_name", "preemption_policy", "restart_policy")
)
"""Kubernetes leaves these out unless they are set."""
_QUANTITY_MAPS = frozenset(("limits", "requests", "overhead", "capacity", "allocatable"))


def encode(message: Any) -> bytes:
    parts: list[bytes] = []
    for name, number in _FIELDS[type(message)].items():
        value = getattr(message, name)
        if isinstance(value, dict):
            for key, each in sorted(value.items()):
                item = _field(1, str(each)) if name in _QUANTITY_MAPS else each
                parts.append(_field(number, _field(1, key) + _field(2, item)))
        elif isinstance(value, tuple):
            parts += [_field(number, each) for each in value]
        elif value or (value is not None and name not in _UNLESS_EMPTY):
            parts.append(_field(number, value))
    if type(message) is meta.ObjectMeta and message.creation_timestamp is None:
        parts.append(_field(8, b""))
    return b"".join(parts) + _UNREAD.get(type(message), b"")


def encode_list(items: Iterable[bytes]) -> bytes:
    return b"".join(_field(2, each) for each in items)


def _field(number: int, value: Any) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    if isinstance(value, str):
        value = value.encode(errors="replace")
    elif isinstance(value, datetime):
        value = _field(1, int(value.timestamp())) + _field(2, 0)
    elif not isinstance(value, bytes):
        value = encode(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + bytes(value)


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _blank(texts: Iterable[int], numbers: Iterable[int] = ()) -> bytes:
    return b"".join([*(_field(each, "") for each in texts), *(_field(each, 0) for each in numbers)])


_KUBELET_ENDPOINT = _field(6, _field(1, _blank([], [1])))
_UNREAD: dict[type, bytes] = {
    meta.ObjectMeta: _blank([2, 4]),
    pod_parts.PodSpec: _blank([3, 6, 8, 9, 14, 16, 17], [12, 13]),
    pod_parts.PodStatus: _blank([3, 4, 5, 6, 14], [17]),
    container.Container: _blank([5, 13, 14, 20], [16, 17, 18]),
    container.ContainerPort: _blank([1]),
    node.NodeSpec: _blank([1, 2, 3]),
    node.NodeStatus: _blank([3]) + _KUBELET_ENDPOINT + _field(7, _blank(range(1, 11))),
}
