"""The cluster as the scheduler sees it: nodes, the pods on them, and other objects."""

from collections.abc import Callable, Iterator
from typing import Any

from moorage.cluster.columns import NodeTable
from moorage.cluster.matching import PodCounts
from moorage.cluster.placed import Placed
from moorage.cluster.undo import UndoLog
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod

PodHook = Callable[[Pod, str], None]
_LOG_LENGTH = 4096


class Cluster:
    def __init__(self) -> None:
        self.table = NodeTable()
        self.undo = UndoLog()
        self.pods: dict[str, Placed] = {}
        """By UID, the pods on nodes that exist. Only these count for anything."""
        self.strays: dict[str, Placed] = {}
        """By UID, the pods whose node we have not seen yet, or no longer see."""
        self.pods_on: dict[str, dict[str, Placed]] = {}
        self.held = 0
        """How many of `pods` are only held."""
        self.counts = PodCounts(self.pods)
        self.objects: dict[type[Object], dict[str, dict[str, Any]]] = {}
        """By kind, namespace and name."""
        self.on_pod_added: list[PodHook] = []
        self.on_pod_removed: list[PodHook] = []
        self._changed_rows: list[int] = []
        self.version = 0
        """Counts changes to rows. It never goes back: undoing a change is another change."""

    def changed_since(self, version: int) -> list[int] | None:
        """The rows changed after `version`, with repeats, or None if we no longer know."""
        behind, log = self.version - version, self._changed_rows
        return log[len(log) - behind :] if behind <= len(log) else None

    def touch(self, row: int) -> None:
        self.version += 1
        log = self._changed_rows
        log.append(row)
        if len(log) > 2 * _LOG_LENGTH:
            del log[:_LOG_LENGTH]

    def find(self, uid: str) -> Placed | None:
        return self.pods.get(uid) or self.strays.get(uid)

    def add(self, placed: Placed) -> None:
        pod, node = placed.pod, placed.node
        pod.size  # noqa: B018 - raises for a malformed pod before anything has changed
        uid = pod.metadata.uid
        self.pods_on.setdefault(node, {})[uid] = placed
        row = self.table.rows.get(node)
        if row is None:
            self.strays[uid] = placed
        else:
            self.pods[uid] = placed
            self._count(placed, row, 1, self.on_pod_added)
        self.undo.record(self.remove, placed)

    def remove(self, placed: Placed) -> None:
        uid, neighbours = placed.pod.metadata.uid, self.pods_on[placed.node]
        del neighbours[uid]
        if not neighbours:
            del self.pods_on[placed.node]
        if self.strays.pop(uid, None) is None:
            del self.pods[uid]
            self._count(placed, self.table.rows[placed.node], -1, self.on_pod_removed)
        self.undo.record(self.add, placed)

    def _count(self, placed: Placed, row: int, sign: int, hooks: list[PodHook]) -> None:
        pod = placed.pod
        self.table.use(row, pod.size, sign)
        self.counts.update(placed, sign)
        self.held += sign * placed.held
        self.touch(row)
        for hook in hooks:
            hook(pod, placed.node)

    def node(self, name: str) -> Node | None:
        row = self.table.rows.get(name)
        return None if row is None else self.table.nodes[row]

    def put_node(self, node: Node) -> None:
        """Add or replace a node. Raises ValueError, changing nothing, for a bad quantity."""
        table, allocatable = self.table, node.allocatable
        for name in allocatable:
            if name not in table.allocatable:
                pods = self.pods.values()
                table.track(name, ((table.rows[p.node], p.pod.requests.get(name, 0)) for p in pods))
        early = [] if node.name in table.rows else self._lift(node.name)
        self.touch(table.put(node, allocatable))
        for placed in early:
            self.add(placed)

    def remove_node(self, name: str) -> None:
        # The last node moves into the freed row, and its pods follow it there.
        lifted = self._lift(name) + self._lift(self.table.names[-1])
        self.table.pop(name)
        for placed in lifted:
            self.add(placed)
        self.version += 1
        self._changed_rows.clear()

    def _lift(self, node: str) -> list[Placed]:
        pods = list(self.pods_on.get(node, {}).values())
        for placed in pods:
            self.remove(placed)
        return pods

    def get(self, kind: type[Object], name: str, namespace: str = "") -> Any:
        return self.objects.get(kind, {}).get(namespace, {}).get(name)

    def all(self, kind: type[Object]) -> Iterator[Any]:
        return (obj for named in self.objects.get(kind, {}).values() for obj in named.values())

    def put_object(self, obj: Object) -> None:
        self.objects.setdefault(type(obj), {}).setdefault(obj.namespace, {})[obj.name] = obj

    def remove_object(self, obj: Object) -> None:
        by_namespace = self.objects[type(obj)]
        del by_namespace[obj.namespace][obj.name]
        if not by_namespace[obj.namespace]:
            del by_namespace[obj.namespace]
