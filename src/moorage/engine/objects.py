"""Following nodes, and every other object that is not a pod."""

from collections.abc import Callable, Hashable
from typing import Any

from msgspec.structs import replace

from moorage.engine.gangs.membership import Memberships
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.listeners import Listeners
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.jobs.conventions import GROUP_KINDS, LABELS_NODES
from moorage.jobs.topology import Topology, wider_levels
from moorage.objects.kinds import Namespace, PodDisruptionBudget
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.windows import Window, window_of


class Objects(EnginePart):
    """Stores each change, tells the plugins and the caches, and wakes the jobs that care."""

    def __init__(
        self,
        state: SharedState,
        placer: Placer,
        memberships: Memberships,
        on_edit: Callable[[Object], None],
    ) -> None:
        super().__init__(state)
        self._placer = placer
        self._memberships = memberships
        self._on_edit = on_edit
        self._labellers: dict[type[Object], Callable[[Node], Node] | None] = {}
        """By the kind that describes nodes. None is out of date."""
        self.unlabelled = False
        """Whether `relabel` has work to do."""
        self.listeners = Listeners(state.ledger.cluster, state.outbox)

    def replace(self, like: Object, new: Any) -> None:
        """`new` takes the place of the object named as `like` is. None deletes it."""
        cluster = self._ledger.cluster
        if isinstance(like, Node):
            self._node_changed(cluster.node(like.name), new and self._labelled(new))
        else:
            self._object_changed(cluster.get(type(like), like.name, like.namespace), new)

    def _labelled(self, node: Node) -> Node:
        for kind, labeller in self._labellers.items():
            if labeller is None:
                labeller = self._labellers[kind] = LABELS_NODES[kind].node_labels(
                    self._ledger.cluster
                )
            node = labeller(node)
        return node

    def relabel(self) -> None:
        """Once for a whole burst of changes to the objects that describe nodes."""
        self.unlabelled = False
        for node in list(self._ledger.cluster.table.nodes):
            self.replace(node, node)

    def show_namespaces(self) -> None:
        """To a queue tree that is new."""
        for namespace in self._ledger.cluster.objects.get(Namespace, {}).get("", {}).values():
            self._namespace_changed(namespace, present=True)

    def suppose(self, old: Node | None, new: Node | None) -> None:
        """Change a node for a question, or change it back. This wakes nobody."""
        if new is not None:
            self._ledger.cluster.put_node(new)
        elif old is not None:
            self._ledger.cluster.remove_node(old.name)
        self.listeners.object_changed(old, new)
        self._placer.changed(Node)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        cluster = self._ledger.cluster
        changes: list[Hashable]
        if new is None:
            if old is None:
                return
            row = cluster.table.rows[old.name]
            cluster.remove_node(old.name)
            self._state.lacks.node_removed(row)
            self._state.windows.set(old.name, None)
            changes = [topics.NODE_REMOVED]
        else:
            changes = [topics.NODE_ADDED] if old is None else [*topics.of_node(old, new)]
            if not changes:
                return
            try:
                cluster.put_node(new)
            except ValueError:  # with no capacity that we can read, it can take nothing
                self._node_changed(old, None)
                return
            if (window := window_of(new)) != (old and window_of(old)):
                self._window_changed(new, window)
                changes.append("unschedulable")
            if not {"images", "ready"}.issuperset(changes):
                self._ledger.changes.node(new.name, edited=True)
            if (tree := self._ledger.tree) and tree.flavored and (not old or "labels" in changes):
                self._ledger.rebill(self._ledger.on(new.name))
        self._ledger.node_version += not {"images", "annotations", "ready"}.issuperset(changes)
        self._changed(Node, old, new, changes)

    def follow_windows(self) -> None:
        """To the jobs that wait, a window's start or end is like a cordon's."""
        windows = self._state.windows
        for name in (due := windows.due()):
            windows.set(name, windows.by_node[name])
            self._ledger.changes.node(name, edited=True)
        if due:
            self._ledger.node_version += 1
            self._placer.changed(Node)
            self._backlog.notify("unschedulable")

    def _window_changed(self, node: Node, window: Window | None) -> None:
        self._state.windows.set(node.name, window)
        if window is not None and window.problem:
            note = f"{window.problem}; the node takes no new pods until that is mended"
            self._outbox.problems.append((node, "InvalidWindow", note))

    def _object_changed(self, old: Any, new: Any) -> None:
        cluster, obj = self._ledger.cluster, new or old
        if obj is None:
            return
        if new is None:
            cluster.remove_object(old)
        else:
            cluster.put_object(new)
        edited = old is None or new is None or not _same_but_for_version(old, new)
        if isinstance(obj, GROUP_KINDS):
            self._memberships.object_changed(obj, new is not None, edited)
        if not edited:
            self.listeners.object_changed(old, new)
            return
        if old is None or new is None or not _same_but_for_status(old, new):
            self._on_edit(obj)
        if type(obj) in LABELS_NODES:
            self._labellers[type(obj)], self.unlabelled = None, bool(cluster.table.names)
        if isinstance(obj, Topology):
            kinds = [kind for kind in GROUP_KINDS if issubclass(kind, Topology)]
            cluster.table.wider_levels = wider_levels(t for k in kinds for t in cluster.all(k))
            self._backlog.wake_all()
        if isinstance(obj, PodDisruptionBudget) and self._ledger.budgets.update(old, new):
            self._running.reset()
        if isinstance(obj, Namespace):
            self._namespace_changed(obj, present=new is not None)
        self._changed(type(obj), old, new, [])

    def _namespace_changed(self, namespace: Namespace, present: bool) -> None:
        tree = self._ledger.tree
        if tree is not None and present:
            problems = tree.update_namespace(namespace)
            self._outbox.problems.extend(
                (namespace, "InvalidQuota", problem) for problem in problems
            )
        elif tree is not None:
            tree.remove_namespace(namespace.name)

    def _changed(self, kind: type[Object], old: Any, new: Any, changes: list[Hashable]) -> None:
        self.listeners.object_changed(old, new)
        self._placer.changed(kind)
        self._backlog.notify(kind, *changes)


def _same_but_for_version(old: Object, new: Object) -> bool:
    return (
        replace(old, metadata=replace(old.metadata, resource_version=new.metadata.resource_version))
        == new
    )


def _same_but_for_status(old: Any, new: Any) -> bool:
    return hasattr(old, "status") and _same_but_for_version(replace(old, status=new.status), new)
