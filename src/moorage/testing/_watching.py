"""Stand-ins for pods, nodes and the cluster, which raise when a plugin reads the undeclared."""

import inspect
from collections.abc import Iterator
from typing import Any

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.pod_plugin import Reads
from moorage.framework.view import ClusterView, resolve_kind
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_PARTS = ("metadata", "spec", "status")
_POD_ALIASES = {
    **{name: f"metadata.{name}" for name in ("name", "namespace", "uid", "labels", "annotations")},
    "priority": "spec.priority",
    "requests": "size",
}
_LABEL_READERS = ("labels", "has_label", "map_label", "matches", "sum_by_label", "count_values")
_NODE_FIELDS = {
    **dict.fromkeys((*_LABEL_READERS, "metadata.labels"), ("labels",)),
    **dict.fromkeys(("annotations", "metadata.annotations"), ("annotations",)),
    **dict.fromkeys(("map_taints", "spec.taints"), ("taints",)),
    **dict.fromkeys(("unschedulable", "spec.unschedulable"), ("unschedulable",)),
    **dict.fromkeys(("allocatable", "status.allocatable"), ("allocatable",)),
    **dict.fromkeys(("pods", "counts", "count_pods"), ("pods",)),
    "status.images": ("images",),
    "requested": ("requested",),
    "free": ("allocatable", "requested"),
}
_BEYOND_ONE_NODE = ("sum_by_label", "count_values")


class Undeclared(Exception):
    pass


class WatchedPod:
    def __init__(self, pod: Pod, reads: Reads, part: str = "") -> None:
        self._pod, self._reads, self._part = pod, reads, part

    def __getattr__(self, name: str) -> Any:
        target = getattr(self._pod, self._part) if self._part else self._pod
        path = f"{self._part}.{name}" if self._part else name
        value = getattr(target, name)
        if self._declared(path):
            return value
        if path in _PARTS:
            return WatchedPod(self._pod, self._reads, path)
        # What a pod works out from its other fields may be read if those may.
        derived = getattr(Pod, path, None)
        if inspect.isfunction(derived):
            return derived.__get__(self)
        try:
            if isinstance(derived, property):
                return derived.__get__(self)
        except Undeclared:
            pass
        raise Undeclared(f"it reads pod.{path}; add {path!r} to reads.pod")

    def _declared(self, path: str) -> bool:
        declared = {_POD_ALIASES.get(each, each) for each in self._reads.pod}
        path = _POD_ALIASES.get(path, path)
        if path == "size":
            return bool(declared & {"size", "spec"})
        # We cannot see what is read inside a field, so any declared part of it has to do.
        inside = path not in _PARTS and any(each.startswith(f"{path}.") for each in declared)
        return inside or path in declared or path.partition(".")[0] in declared


class WatchedNodes:
    """Stands for `Nodes`, a `NodeInfo`, its `Node`, or a part of that."""

    def __init__(self, target: Any, reads: Reads, part: str = "") -> None:
        self._target, self._reads, self._part = target, reads, part

    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator["WatchedNodes"]:
        return (WatchedNodes(each, self._reads) for each in self._target)

    def __getitem__(self, index: int) -> "WatchedNodes":
        return WatchedNodes(self._target[index], self._reads)

    def __getattr__(self, name: str) -> Any:
        value, reads = getattr(self._target, name), self._reads
        if name in _PARTS or isinstance(value, Nodes | NodeInfo | Node):
            return WatchedNodes(value, reads, name if name in _PARTS else "")
        if reads.node_local and name in _BEYOND_ONE_NODE:
            raise Undeclared(f"{name} looks at other nodes, so reads.node_local must be False")
        declared = {*reads.node, *(["requested"] if "pods" in reads.node else [])}
        for field in _NODE_FIELDS.get(f"{self._part}.{name}" if self._part else name, ()):
            if field not in declared:
                raise Undeclared(f"it reads the nodes' {field}; add {field!r} to reads.node")
        return value


class WatchedCluster:
    def __init__(self, view: ClusterView, reads: Reads) -> None:
        self._view, self.api = view, view.api
        self._kinds = {resolve_kind(each) for each in reads.kinds} | (
            {Node} if reads.node else set()
        )

    def get(self, kind: type[Object] | str, name: str, namespace: str = "") -> Any:
        return self._view.get(self._declared(kind), name, namespace)

    def list(self, kind: type[Object] | str, namespace: str | None = None) -> Any:
        return self._view.list(self._declared(kind), namespace)

    def _declared(self, kind: type[Object] | str) -> type[Object]:
        if (kind := resolve_kind(kind)) not in self._kinds:
            raise Undeclared(f"it reads objects of kind {kind.KIND}; add that to reads.kinds")
        return kind
